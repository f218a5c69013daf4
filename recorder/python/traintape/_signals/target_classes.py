"""How a classification loss's targets are spread over the classes, which gives the loss of a model that guesses."""

import torch

from traintape._inspect.objects import is_tensor
from traintape._native import Signal
from traintape._runtime.events import LossComputed
from traintape._runtime.observers import Subscriber, on

VALID_TARGETS = Signal("valid_targets")
DISTINCT_TARGETS = Signal("distinct_targets")
TARGET_ENTROPY = Signal("target_entropy")


class TargetClasses(Subscriber):
    @on(LossComputed)
    def _record(self, event: LossComputed) -> None:
        prediction, target, ignored = event.prediction, event.target, event.settings.ignore_index
        if event.function not in ("cross_entropy", "nll_loss") or not is_tensor(target) or target.dtype != torch.int64:
            return
        shape = () if prediction is None else prediction.shape
        if shape and (counts := self.meter.classes(target, shape[min(1, len(shape) - 1)], ignored)):
            self.record(VALID_TARGETS, event, counts[0])
            self.record(DISTINCT_TARGETS, event, counts[1])
            self.record(TARGET_ENTROPY, event, counts[2])
