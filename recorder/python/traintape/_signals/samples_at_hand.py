"""The size of the data set in a loop without a loader, which tells full-batch training from a batch that is stuck."""

import sys

from torch.nn.parameter import is_lazy

from traintape import _torch
from traintape._inspect.frames import program_frames, variables
from traintape._native import Signal, is_tensor, read_number
from traintape._runtime.events import BatchLoaded, InputsSeen
from traintape._runtime.observers import Subscriber, on

SAMPLES_AT_HAND = Signal("samples_at_hand")


def _shape(value: object) -> tuple[int, ...]:
    if is_tensor(value):
        with _torch.unobserved():
            return () if value.is_nested or is_lazy(value) else tuple(value.shape)
    numpy = sys.modules.get("numpy")
    return tuple(getattr(value, "shape", ())) if numpy and type(value) in (numpy.ndarray, numpy.memmap) else ()


class SamplesAtHand(Subscriber):
    @on(BatchLoaded)
    def _leave_it_to_the_loader(self, _: BatchLoaded) -> None:
        self.listen_to_all(False)

    @on(InputsSeen)
    def _record(self, event: InputsSeen) -> None:
        if not (event.pass_.is_differentiable and event.inputs):
            return
        self.listen_to_all(False)
        if own := _shape(event.inputs[0]):
            values = [event.inputs[0]._base, *(value for frame in program_frames() for _, value in variables(frame))]
            counts = [shape[0] for shape in map(_shape, values) if shape and shape[1:] == own[1:]]
            self.record(SAMPLES_AT_HAND, event, read_number(max([own[0], *counts])))
