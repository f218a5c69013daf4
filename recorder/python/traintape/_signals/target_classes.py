"""How a classification loss's targets are spread over the classes, which gives the loss of a model that guesses."""

import torch

from traintape._inspect.objects import is_tensor
from traintape._native import Signal
from traintape._runtime.events import LossComputed
from traintape._runtime.observers import Subscriber, on

VALID_TARGETS = Signal("valid_targets")
DISTINCT_TARGETS = Signal("distinct_targets")
TARGET_ENTROPY = Signal("target_entropy")
_OVER_CLASSES = ("cross_entropy", "nll_loss", "linear_cross_entropy")


class TargetClasses(Subscriber):
    @on(LossComputed)
    def _record(self, event: LossComputed) -> None:
        prediction, target, (_, ignored, _, classes) = event.prediction, event.target, event.settings
        if event.function not in _OVER_CLASSES or not is_tensor(target) or target.dtype != torch.int64:
            return
        if event.function == "linear_cross_entropy":
            ignored = -100 if ignored is None else ignored
        elif shape := () if prediction is None else prediction.shape:
            classes = shape[min(1, len(shape) - 1)]
        if classes is not None and (counts := self.meter.classes(target, classes, ignored)):
            self.record(VALID_TARGETS, event, counts[0])
            self.record(DISTINCT_TARGETS, event, counts[1])
            self.record(TARGET_ENTROPY, event, counts[2])
