"""How many steps an optimizer's state has seen, which shows an optimizer that is rebuilt or not restored."""

from traintape._capture.optimizers import state_of
from traintape._inspect.nested import children
from traintape._native import Signal, read_number
from traintape._runtime.events import OptimizerStepped
from traintape._runtime.observers import Subscriber, on

OPTIMIZER_STEPS = Signal("optimizer_steps")


class OptimizerSteps(Subscriber):
    @on(OptimizerStepped)
    def _record(self, event: OptimizerStepped) -> None:
        """It goes by the first parameter that has any state. An optimizer without state gets no row."""
        for state in list(state_of(event.optimizer)):
            entries = state if type(state) is dict else dict(children(state))
            if (own_count := self.meter.number(entries.get("step"))) is not None:
                return self.record(OPTIMIZER_STEPS, event, own_count)
            if any(item is not None for item in entries.values()):
                return self.record(OPTIMIZER_STEPS, event, read_number(event.tracked.steps))
