"""The learning rate of each parameter group."""

from traintape._capture.optimizers import groups_of
from traintape._runtime.events import OptimizerStepping
from traintape._runtime.observers import Subscriber, on


class LearningRates(Subscriber):
    @on(OptimizerStepping)
    def _record(self, event: OptimizerStepping) -> None:
        for number, group in enumerate(groups_of(event.optimizer)):
            if reading := self.meter.number(group.get("lr")):
                event.step.learning_rate(number, reading)
