"""A graph that Dynamo has traced, as planning reads it.

Nothing here compares a symbolic size or asks for its value, since that would add a guard and so a recompile.
"""

import operator
import re
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

#: Operators that run their first argument, a subgraph, once on their other arguments.
_PLAIN_CALLS = ("tag_activation_checkpoint", "wrap_activation_checkpoint", "wrap")
_RESHAPES = {"view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze"}
_COPIES = {"contiguous", "clone", "detach"}
CASTS = {"to", "type", "type_as", "float", "double", "half", "bfloat16", "long", "int"}
#: Operations whose result has the elements of their first argument, in any order.
REARRANGEMENTS = _RESHAPES | _COPIES | {"permute", "transpose", "t", "movedim", "swapaxes"}


def example(node: Any) -> Any:
    """The value that a node had while it was traced. A tensor has its shape and dtype, and no elements."""
    return node.meta.get("example_value") if isinstance(node, Node) else None


def is_plain(node: Any) -> bool:
    """Whether it is a dense tensor of no subclass. An operation on a distributed one may be a collective."""
    value = example(node)
    return type(value).__name__ == "FakeTensor" and value.layout == torch.strided and not value.is_nested


def operation(node: Node) -> str | None:
    """The name of the tensor method or the function of PyTorch's or Python's that a node calls."""
    if node.op == "call_method":
        return str(node.target)
    home = str(getattr(node.target, "__module__", ""))
    is_known = node.op == "call_function" and home.partition(".")[0] in ("torch", operator.add.__module__)
    return getattr(node.target, "__name__", None) if is_known else None


def argument(node: Node, position: int, name: str) -> Any:
    return node.args[position] if position < len(node.args) else node.kwargs.get(name)


def module_call(node: Node) -> str | None:
    """The key of the innermost module call that a node was traced in."""
    return next(reversed(node.meta.get("nn_module_stack") or {}), None)


def is_within(node: Node, call: str) -> bool:
    return node.op not in ("placeholder", "output") and call in (node.meta.get("nn_module_stack") or {})


def users_of(node: Node) -> list[Node]:
    """Less those that only ask for its size."""
    return [user for user in node.users if not isinstance(example(user), torch.SymInt | int | torch.Size)]


def keeps_values(node: Node) -> bool:
    """Whether a node only rearranges its first argument, or casts it to a float that holds it exactly."""
    name = operation(node)
    if not (node.args and is_plain(node) and is_plain(node.args[0])):
        return False
    before, after = example(node.args[0]).dtype, example(node).dtype
    is_wider = before.is_floating_point and after.is_floating_point and after.itemsize > before.itemsize
    return (name in REARRANGEMENTS and before == after) or (name in CASTS and (before == after or is_wider))


class TracedGraph:
    """Its checkpointed parts count as part of the graph itself."""

    def __init__(self, module: GraphModule) -> None:
        self.module = module
        #: A subgraph's inputs and results, and the nodes that they stand for.
        self._aliases: dict[Node, Node] = {}
        self.inputs = {node: at for at, node in enumerate(module.graph.find_nodes(op="placeholder", sort=True))}
        #: In the order in which the program runs them.
        self.nodes = list(self._flattened(module))
        results = enumerate(_results(module))
        self.outputs = {self.original(node): at for at, node in results if isinstance(node, Node)}

    def _flattened(self, module: GraphModule) -> Iterator[Node]:
        for node in module.graph.nodes:
            if node.op == "call_function" and getattr(node.target, "__name__", None) in _PLAIN_CALLS:
                body = getattr(module, node.args[0].target)
                given = zip(body.graph.find_nodes(op="placeholder", sort=True), node.args[1:], strict=False)
                self._aliases |= {inner: outer for inner, outer in given if isinstance(outer, Node)}
                yield from self._flattened(body)
                items = {user: _results(body)[user.args[1]] for user in node.users if user.target is operator.getitem}
                self._aliases |= {outer: inner for outer, inner in items.items() if isinstance(inner, Node)}
            elif node.op.startswith("call") and node not in self._aliases:
                yield node

    def original(self, node: Node) -> Node:
        while node in self._aliases:
            node = self._aliases[node]
        return node

    def ancestors(self, nodes: Iterable[Any]) -> list[Node]:
        """These nodes and all that they are computed from, the nearest first."""
        found = list({self.original(node): None for node in nodes if isinstance(node, Node)})
        seen = set(found)
        for node in found:
            for parent in map(self.original, node.all_input_nodes):
                if parent not in seen:
                    seen.add(parent)
                    found.append(parent)
        return found

    def is_parameter(self, node: Node) -> bool:
        return node in self.inputs and isinstance(example(node), torch.nn.Parameter)

    def variable_of(self, node: Node) -> str | None:
        """The local variable that a tensor input is, or is an item of. None for an attribute, as a module's are."""
        source = getattr(getattr(node.meta.get("grapharg"), "source", None), "name", "")
        found = re.fullmatch(r"L\['(\w+)'\](\[[^\]]+\])*", source() if callable(source) else source)
        return found[1] if found and isinstance(example(node), Tensor) and not self.is_parameter(node) else None


def _results(module: GraphModule) -> Any:
    results = module.graph.find_nodes(op="output")[0].args[0]
    return results if isinstance(results, tuple | list) else [results]
