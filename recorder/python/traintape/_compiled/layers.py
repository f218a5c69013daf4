"""Finds the module calls of a graph whose output is that of one matrix product or convolution."""

import enum
import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.fx import GraphModule, Node

from traintape._compiled.recipes import Recipe, RecipeWriter, Shape
from traintape._compiled.traced import (
    CASTS,
    TracedGraph,
    argument,
    example,
    is_plain,
    is_within,
    keeps_values,
    module_call,
    operation,
    users_of,
)


class Kind(enum.Enum):
    MATRIX = enum.auto()
    CONVOLUTION = enum.auto()
    #: `nn.MultiheadAttention`, whose output is that of its last product.
    ATTENTION = enum.auto()
    #: It has no product. It only shows that the model reads tokens.
    EMBEDDING = enum.auto()


@dataclass(frozen=True, slots=True)
class _Signature:
    """The position and the name of each of a function's arguments."""

    kind: Kind
    input: tuple[int, str] = (0, "input")
    weight: tuple[int, str] = (1, "weight")
    bias: tuple[int, str] | None = (2, "bias")


_SIGNATURES = {
    "linear": _Signature(Kind.MATRIX),
    "addmm": _Signature(Kind.MATRIX, (1, "mat1"), (2, "mat2"), (0, "input")),
    "matmul": _Signature(Kind.MATRIX, weight=(1, "other"), bias=None),
    "mm": _Signature(Kind.MATRIX, weight=(1, "mat2"), bias=None),
    **{f"{kind}{axes}d": _Signature(Kind.CONVOLUTION) for kind in ("conv", "conv_transpose") for axes in (1, 2, 3)},
    "multi_head_attention_forward": _Signature(
        Kind.ATTENTION, (0, "query"), (11, "out_proj_weight"), (12, "out_proj_bias")
    ),
    "embedding": _Signature(Kind.EMBEDDING, bias=None),
    "embedding_bag": _Signature(Kind.EMBEDDING, bias=None),
}


@dataclass(frozen=True, slots=True)
class PlannedInput:
    shape: Shape
    #: The same for layers that get the same tensor.
    identity: int
    requires_grad: bool
    #: The shape of the feature maps that it was flattened from.
    unflattened: Shape


@dataclass(frozen=True, slots=True, eq=False)
class PlannedLayer:
    """One module call. It has no name, since identical blocks share one graph. A parameter tells which is running."""

    kind: Kind
    #: The position of that parameter among the graph's inputs.
    parameter: int
    module_class: type
    #: The attributes that led to the module. They choose among modules that share the parameter.
    path: tuple[str, ...]
    #: None if the module changes its input before the product.
    input: PlannedInput | None
    #: The module may rearrange the product before it returns it.
    product_shape: Shape
    output_shape: Shape
    bias: Recipe | None


class LayerFinder:
    def __init__(self, graph: TracedGraph, recipes: RecipeWriter) -> None:
        self._graph, self._recipes = graph, recipes
        self._nodes_by_call: dict[str, list[Node]] = defaultdict(list)
        for node in graph.nodes:
            for call in node.meta.get("nn_module_stack") or ():
                self._nodes_by_call[call].append(node)

    def all(self) -> dict[Node, PlannedLayer]:
        return {node: layer for node in self._graph.nodes if (layer := self._layer(node))}

    def _layer(self, node: Node) -> PlannedLayer | None:
        signature, call, graph = _SIGNATURES.get(operation(node) or ""), module_call(node), self._graph
        if signature is None or call is None or {"alpha", "beta", "out"} & node.kwargs.keys():
            return None
        kind = signature.kind
        given, weight = argument(node, *signature.input), argument(node, *signature.weight)
        bias = argument(node, *signature.bias) if signature.bias else None
        if not is_plain(weight) or (kind is Kind.MATRIX and example(weight).dim() != 2):
            return None
        for_weight = self._within(call, weight)
        parameter = next(filter(graph.is_parameter, for_weight), None)
        if parameter is None:
            return None
        path, module_class = node.meta["nn_module_stack"][call]
        identity = (graph.inputs[parameter], module_class, tuple(re.findall(r"\w+", path.replace("._modules", ""))))
        if kind is Kind.EMBEDDING:
            return PlannedLayer(kind, *identity, self._input(given), None, None, None) if is_plain(given) else None
        product = node if kind is not Kind.ATTENTION else next((own for own in node.users if own.args[1] == 0), None)
        if product is None or not is_plain(product) or (output := _returned(product, call)) is None:
            return None
        others = (own for own in self._nodes_by_call[call] if own is not output and own not in for_weight)
        if kind is not Kind.ATTENTION and any(is_plain(own) and _leaves(own, call) for own in others):
            return None  # Nothing tells which of the module's results this one is.
        bias_recipe = None if bias is None else self._recipes.write(bias)
        if bias is not None and (bias_recipe is None or example(bias).dim() != 1):
            return None
        # Attention's first product may be that of its keys, unless they are its queries.
        is_ambiguous = kind is Kind.ATTENTION and not given is argument(node, 1, "key") is argument(node, 2, "value")
        source = None if is_ambiguous else self._as_given(given, call)
        shapes = self._recipes.shape(product), self._recipes.shape(output)
        return PlannedLayer(kind, *identity, self._input(source) if source else None, *shapes, bias_recipe)

    def _within(self, call: str, node: Node) -> list[Node]:
        """A node, and what the module computed it from."""
        found = [self._graph.original(node)]
        for own in found:
            parents = map(self._graph.original, own.all_input_nodes) if is_within(own, call) else ()
            found += [parent for parent in parents if parent not in found]
        return found

    def _as_given(self, operand: Node, call: str) -> Node | None:
        """The module's input, if the product reads just that."""
        while is_within(operand, call):
            if not (keeps_values(operand) or operation(operand) in CASTS):
                return None
            operand = operand.args[0]  # type: ignore[assignment]
        return self._graph.original(operand) if is_plain(operand) else None

    def _input(self, node: Node) -> PlannedInput:
        source: Any = node.args[0] if keeps_values(node) else None
        is_flattened = source is not None and example(node).dim() == 2 and example(source).dim() > 3
        unflattened = self._recipes.shape(source) if is_flattened else None
        return PlannedInput(self._recipes.shape(node), id(node), example(node).requires_grad, unflattened)

    def misses_a_layer(self, found: dict[Node, PlannedLayer]) -> bool:
        """Whether one of PyTorch's own layers runs in the graph, or in any subgraph, and has not been found."""
        kinds = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.MultiheadAttention)
        for module in self._graph.module.modules():
            for node in module.graph.nodes if isinstance(module, GraphModule) else ():
                if operation(node) in _SIGNATURES and node not in found and (call := module_call(node)):
                    module_class = node.meta["nn_module_stack"][call][1]
                    if isinstance(module_class, type) and issubclass(module_class, kinds):
                        return True
        return False


def _leaves(node: Node, call: str) -> bool:
    return any(not is_within(user, call) for user in users_of(node))


def _returned(product: Node, call: str) -> Node | None:
    """What the module returns, if that is the product, at most rearranged."""
    while inside := [user for user in users_of(product) if is_within(user, call)]:
        if len(inside) > 1 or not keeps_values(inside[0]) or inside[0].args[0] is not product:
            return None
        product = inside[0]
    return product if users_of(product) else None
