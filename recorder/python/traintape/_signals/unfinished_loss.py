"""The loss of a loop that stops at a NaN. It never reaches `backward`, and is left in one of the variables."""

import traceback

from torch import Tensor

from traintape._inspect.frames import program_frames, variables
from traintape._inspect.objects import is_scalar
from traintape._native import Signal
from traintape._runtime.events import RecordingEnding
from traintape._runtime.observers import Subscriber, on

UNFINISHED_LOSS = Signal("unfinished_loss")


class UnfinishedLoss(Subscriber):
    @on(RecordingEnding)
    def _record(self, event: RecordingEnding) -> None:
        if event.pass_ is None:
            return
        error = event.error
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)] if error is not None else []
        values = (value for frame in (*frames, *program_frames()) for _, value in variables(frame))
        losses = {
            id(value): value for value in values if type(value) is Tensor and not value.is_leaf and is_scalar(value)
        }
        for loss in losses.values():
            self.record(UNFINISHED_LOSS, event, self.meter.tensor(loss))
