"""How to compute a value of a graph from those that can be had: its inputs, its outputs and a layer's output.

The compiler fuses most operations, so that their results are never in memory. A recipe repeats a few cheap ones
outside the graph. It holds no node, since a node keeps the tensors alive that it was traced with.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_aggregate, map_arg

from traintape import _torch
from traintape._compiled.traced import CASTS, REARRANGEMENTS, TracedGraph, example, is_plain, keeps_values, operation

#: None of them draws a random number, changes a tensor, or waits for a device.
_REPEATABLE = {
    *REARRANGEMENTS,
    *CASTS,
    *("getitem", "narrow", "select", "expand", "expand_as", "cat", "stack", "pad", "roll", "where", "masked_fill"),
    *("add", "sub", "mul", "div", "truediv", "neg", "clamp", "eq", "ne", "lt", "le", "gt", "ge"),
    *("exp", "log", "tanh", "sigmoid", "softmax", "log_softmax", "sum", "mean"),
}
_MOST_OPERATIONS = 24


@dataclass(frozen=True, slots=True)
class Input:
    position: int


@dataclass(frozen=True, slots=True)
class Output:
    position: int


@dataclass(frozen=True, slots=True)
class LayerOutput:
    """Stands for the output of the one layer that a recipe starts from."""


@dataclass(frozen=True, slots=True)
class Size:
    """A size that differs from call to call."""

    expression: Any
    #: For each of its symbols, the input that is that number, or the input and the axis that has that length.
    places: tuple[tuple[Any, int, int | None], ...]


@dataclass(frozen=True, slots=True)
class Operation:
    #: A function, or the name of a tensor's method.
    function: Callable[..., Any] | str
    args: Any
    kwargs: Any


@dataclass(frozen=True, slots=True)
class Recipe:
    #: One of the classes above, or a constant.
    value: Any
    #: The layer whose output it starts from.
    layer: int | None = None
    #: Whether it makes a new tensor, and not just a view.
    allocates: bool = False


#: Each entry is a number or a `Size`. None where a size depends on the data.
Shape = tuple[Any, ...] | None


class _Unavailable(Exception):
    pass


class RecipeWriter:
    def __init__(self, graph: TracedGraph) -> None:
        self._graph = graph
        self._symbols: dict[Any, tuple[int, int | None]] = {}
        for node, position in graph.inputs.items():
            value = example(node)
            for axis, size in enumerate(value.shape) if is_plain(node) else [(None, value)]:
                if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol:
                    self._symbols.setdefault(size.node.expr, (position, axis))

    def _size(self, size: int | torch.SymInt) -> int | Size:
        if not isinstance(size, torch.SymInt):
            return size
        expression = size.node.expr
        if not expression.free_symbols <= self._symbols.keys():
            raise _Unavailable
        places = tuple((symbol, *self._symbols[symbol]) for symbol in expression.free_symbols)
        return Size(expression, places) if places else int(expression)

    def shape(self, node: Node) -> Shape:
        try:
            return tuple(map(self._size, example(node).shape))
        except _Unavailable:
            return None

    def write(
        self, value: Any, *, outputs: bool = False, layers: Mapping[Node, int] = {}, only_elements: bool = False
    ) -> Recipe | None:
        """A recipe that starts from the inputs, and from the `outputs` or one of the `layers`.

        With `only_elements`, the result may have any shape, order and float dtype, which saves copies.
        """
        graph, used_layers, operations = self._graph, set(), []

        def build(node: Node, is_loose: bool = False, has_order: bool = False) -> Any:
            node = graph.original(node)
            if isinstance(example(node), torch.SymInt | int):
                return self._size(example(node))
            if not is_plain(node):
                raise _Unavailable
            # What was changed in place is no longer what the graph says, and its views share this counter.
            if _torch.version(example(node)):
                raise _Unavailable
            if node in layers:
                used_layers.add(layers[node])
                return LayerOutput()
            if node in graph.inputs:
                return Input(graph.inputs[node])
            if outputs and node in graph.outputs:
                return Output(graph.outputs[node])
            name, first = operation(node), node.args[0] if node.args else None
            if is_loose and keeps_values(node) and isinstance(first, Node) and (name in CASTS or not has_order):
                return build(first, is_loose, has_order)
            operations.append(name)
            has_tensor_index = name == "getitem" and any(is_plain(other) for other in node.all_input_nodes[1:])
            if name not in _REPEATABLE or has_tensor_index or len(operations) > _MOST_OPERATIONS:
                raise _Unavailable
            if name == "getitem" and isinstance(first, Node):
                return Operation(node.target, (build(first, is_loose, True), *map_arg(node.args[1:], build)), {})
            return Operation(node.target, map_arg(node.args, build), map_arg(node.kwargs, build))

        try:
            built = map_arg(value, lambda node: build(node, only_elements))
        except _Unavailable:
            return None
        allocates = any(name != "getitem" for name in operations)
        return Recipe(built, next(iter(used_layers), None), allocates) if len(used_layers) <= 1 else None


@dataclass(slots=True)
class Values:
    """What recipes start from, in one call of a graph."""

    inputs: Sequence[Any] = ()
    outputs: Sequence[Any] = ()
    layer_output: Tensor | None = None
    _sizes: dict[Any, int] = dataclasses.field(default_factory=dict)

    def shape(self, shape: Shape) -> tuple[int, ...] | None:
        if shape is None or Size not in map(type, shape):
            return shape
        return tuple(size if type(size) is int else self._size(size) for size in shape)

    def _size(self, size: Size) -> int:
        if size.expression not in self._sizes:
            inputs = self.inputs
            known = {name: inputs[at] if axis is None else inputs[at].shape[axis] for name, at, axis in size.places}
            self._sizes[size.expression] = int(size.expression.xreplace(known))
        return self._sizes[size.expression]

    def of(self, recipe: Recipe | None) -> Any:
        return None if recipe is None else map_aggregate(recipe.value, self._evaluate)

    def _evaluate(self, part: Any) -> Any:
        match part:
            case Input(position):
                return self.inputs[position]
            case Output(position):
                return self.outputs[position]
            case LayerOutput():
                return self.layer_output
            case Size():
                return self._size(part)
            case Operation(function, args, kwargs):
                args, kwargs = map_aggregate(args, self._evaluate), map_aggregate(kwargs, self._evaluate)
                return (getattr(Tensor, function) if isinstance(function, str) else function)(*args, **kwargs)
        return part
