"""What an autograd graph shows, without running it."""

import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

# A loss that is written by hand lies within this many nodes of its root.
_LOSS_NODES = 24
# Each node that is looked at gets a Python object, and an unrolled recurrence has millions.
_MOST_NODES = 50_000


def nodes_of(roots: Sequence[Tensor]) -> Iterator[Any]:
    """The nodes nearest to the roots, each once, the nearest first."""
    waiting: deque[Any] = deque(root.grad_fn for root in roots if root.grad_fn is not None)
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


def _shape(node: Any, output: int = 0) -> tuple[int, ...]:
    results = getattr(node, "_input_metadata", ())
    return tuple(results[output].shape) if output < len(results) and not results[output].is_nested_tensor else ()


def broadcast_size(roots: Sequence[Tensor]) -> int | None:
    """N, if the loss averages an N by N table of differences between N predictions and a target."""
    for node in itertools.islice(nodes_of(roots), _LOSS_NODES):
        if not type(node).__name__.startswith("SubBackward"):
            continue
        shape, operands = _shape(node), [operand for operand in node.next_functions if operand[0] is not None]
        if len(shape) == 2 and shape[0] == shape[1] > 1 and len(operands) == 1:
            operand = operands[0]
            # An explicit new axis, as in a pairwise loss, shows that the table is meant.
            is_meant = type(operand[0]).__name__.startswith("UnsqueezeBackward")
            if _shape(*operand) in ((shape[0], 1), (shape[0],)) and not is_meant:
                return shape[0]
    return None
