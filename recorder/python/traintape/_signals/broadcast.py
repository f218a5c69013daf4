"""A first loss that compares every prediction with every target, because their shapes broadcast to N by N."""

import itertools
from collections.abc import Sequence

from torch import Tensor

from traintape._inspect.graph import nodes_of, shape_of
from traintape._native import Signal, read_number
from traintape._runtime.events import ForwardEnded
from traintape._runtime.observers import Subscriber, on

BROADCAST = Signal("broadcast")
# A loss that is written by hand lies within this many nodes of its root.
_LOSS_NODES = 24


def _broadcast_size(roots: Sequence[Tensor]) -> int | None:
    """N, if the loss averages an N by N table of differences between N predictions and a target."""
    for node in itertools.islice(nodes_of(roots), _LOSS_NODES):
        if not type(node).__name__.startswith("SubBackward"):
            continue
        shape, operands = shape_of(node), [operand for operand in node.next_functions if operand[0] is not None]
        if len(shape) == 2 and shape[0] == shape[1] > 1 and len(operands) == 1:
            operand = operands[0]
            # An explicit new axis, as in a pairwise loss, shows that the table is meant.
            is_meant = type(operand[0]).__name__.startswith("UnsqueezeBackward")
            if shape_of(*operand) in ((shape[0], 1), (shape[0],)) and not is_meant:
                return shape[0]
    return None


class Broadcast(Subscriber):
    @on(ForwardEnded)
    def _read_first_graph(self, event: ForwardEnded) -> None:
        self.listen(ForwardEnded, False)
        if size := _broadcast_size(event.roots):
            self.record(BROADCAST, event, read_number(size))
