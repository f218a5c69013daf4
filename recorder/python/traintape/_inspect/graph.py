"""What an autograd graph shows, without running it."""

import functools
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor
from torch.autograd.graph import Node

from traintape import _integrations, _torch

SUMS = ("AddBackward", "SubBackward", "RsubBackward")
_SCALINGS = (*SUMS, "MulBackward", "DivBackward", "NegBackward", "ToCopyBackward", "CloneBackward")
# Each node that is looked at gets a Python object, and an unrolled recurrence has millions.
_MOST_NODES = 50_000


def nodes_of(roots: Sequence[Tensor]) -> Iterator[Any]:
    """The nodes nearest to the roots, each once, the nearest first."""
    return _nodes_from([root.grad_fn for root in roots if root.grad_fn is not None])


def _nodes_from(tops: Sequence[Any]) -> Iterator[Any]:
    waiting = deque(tops)
    seen = set(waiting)
    while waiting and len(seen) - len(waiting) < _MOST_NODES:
        node = waiting.popleft()
        yield node
        for operand, _ in node.next_functions:
            if operand is not None and operand not in seen:
                seen.add(operand)
                waiting.append(operand)


def leaves_of(roots: Sequence[Tensor]) -> list[Tensor]:
    return [node.variable for node in nodes_of(roots) if type(node).__name__ == "AccumulateGrad"]


def leaf_ids_beneath(tops: Sequence[Any]) -> set[int] | None:
    """None if the graph is too large to search, or hides weights, as a reentrant checkpoint does."""
    names = [(type(node).__name__, node) for node in _nodes_from(tops)]
    if len(names) >= _MOST_NODES or any(name == "CheckpointFunctionBackward" for name, _ in names):
        return None
    return {id(node.variable) for name, node in names if name == "AccumulateGrad"}


def is_compiled_node(node: Any) -> bool:
    return type(node).__name__ == "CompiledFunctionBackward"


def has_compiled_node(roots: Sequence[Tensor]) -> bool:
    return any(map(is_compiled_node, nodes_of(roots)))


def shape_of(node: Any, output: int = 0) -> tuple[int, ...]:
    """The shape of a tensor that the node's operation made. Empty if PyTorch does not tell."""
    results = _torch.results_of(node)
    return tuple(results[output].shape) if output < len(results) and not results[output].is_nested_tensor else ()


def operands_of(node: Node) -> list[Node]:
    return [operand for operand, _ in node.next_functions if operand is not None]


@functools.cache
def _scaling_names() -> tuple[str, ...]:
    return (*_SCALINGS, *(name for integration in _integrations.registered() for name in integration.identity_nodes))


def scalings(node: Node) -> list[Node]:
    """The node, and those beneath it for as long as each only scales or shifts the next."""
    found = [node]
    while type(node).__name__.startswith(_scaling_names()):
        if len(node.next_functions) > 2 or len(operands := operands_of(node)) != 1:
            break
        found.append(node := operands[0])
    return found
