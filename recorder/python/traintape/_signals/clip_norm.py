"""The norm that a step's gradients were clipped to."""

from traintape._native import Reading, Signal
from traintape._runtime.events import GradientsClipping, OptimizerStepping
from traintape._runtime.observers import Subscriber, on
from traintape._runtime.trainers import OfTrainer

CLIP_NORM = Signal("clip_norm")


class ClipNorm(Subscriber):
    _max_norm = OfTrainer[Reading | None](lambda: None)

    @on(GradientsClipping)
    def _note(self, event: GradientsClipping) -> None:
        self._max_norm = self.meter.number(event.max_norm)

    @on(OptimizerStepping)
    def _record(self, event: OptimizerStepping) -> None:
        if self._max_norm is not None:
            self.record(CLIP_NORM, event, self._max_norm)
            self._max_norm = None
