"""The factor that a loss scaler has multiplied a step's loss by."""

from traintape._native import Signal
from traintape._runtime.events import OptimizerStepping
from traintape._runtime.observers import Subscriber, on

LOSS_SCALE = Signal("loss_scale")


class LossScale(Subscriber):
    @on(OptimizerStepping)
    def _record(self, event: OptimizerStepping) -> None:
        self.record(LOSS_SCALE, event, event.loss_scale)
