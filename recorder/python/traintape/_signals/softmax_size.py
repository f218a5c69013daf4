"""Which axis a softmax just before a loss function runs over, as the first step's graph shows it."""

from typing import Any

from traintape import _torch
from traintape._inspect.graph import operands_of, shape_of
from traintape._native import Signal, is_tensor, read_number
from traintape._runtime.events import BackwardBegan, LossComputed
from traintape._runtime.observers import Subscriber, on

SOFTMAX_SIZE = Signal("softmax_size")
# These lay the elements out anew, or take their logarithm.
_ON_THE_WAY = (
    "View",
    "UnsafeView",
    "Reshape",
    "Permute",
    "Transpose",
    "TBackward",
    "Squeeze",
    "Unsqueeze",
    "Clone",
    "ToCopy",
    "LogBackward",
)


def _softmax_size(node: Any) -> int:
    while type(node).__name__.startswith(_ON_THE_WAY) and len(operands := operands_of(node)) == 1:
        node = operands[0]
    if type(node).__name__.startswith(("SoftmaxBackward", "LogSoftmaxBackward")) and (shape := shape_of(node)):
        return 0 if (axis := _torch.saved_axis(node)) is None else shape[axis]
    return 0


class SoftmaxSize(Subscriber):
    @on(LossComputed)
    def _record(self, event: LossComputed) -> None:
        if event.pass_.is_differentiable:
            node = event.prediction.grad_fn if is_tensor(event.prediction) else None
            self.record(SOFTMAX_SIZE, event, read_number(_softmax_size(node)))

    @on(BackwardBegan)
    def _stop(self, _: BackwardBegan) -> None:
        self.listen_to_all(False)
