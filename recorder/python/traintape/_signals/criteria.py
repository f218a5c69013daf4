"""What each loss function returned, with the statistics of the prediction and the target that it was given."""

from traintape._inspect.objects import is_tensor
from traintape._runtime.events import LossComputed
from traintape._runtime.observers import Subscriber, on


class Criteria(Subscriber):
    @on(LossComputed)
    def _record(self, event: LossComputed) -> None:
        pass_, function, _, loss, prediction, target, reduction, ignore_index = event
        operands = (
            self.meter.tensor(prediction) if pass_.is_detailed and is_tensor(prediction) else None,
            self.meter.tensor(target) if is_tensor(target) else None,
        )
        self.core.criterion(pass_, function, (reduction, ignore_index), loss, operands)
