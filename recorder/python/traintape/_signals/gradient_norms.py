"""The norm of each optimizer's gradients before and after a backward pass.

It shows what is carried over from an earlier step, thrown away or clipped.
"""

import itertools

from torch import Tensor
from torch.optim import Optimizer

from traintape._capture.optimizers import TrackedOptimizer, held_by
from traintape._native import Signal
from traintape._runtime.events import BackwardBegan, BackwardEnded
from traintape._runtime.observers import Subscriber, on

GRAD_BEFORE = Signal("grad_before")
GRAD_AFTER = Signal("grad_after")


class GradientNorms(Subscriber):
    @on(BackwardBegan, BackwardEnded)
    def _record(self, event: BackwardBegan | BackwardEnded) -> None:
        signal, parameters = GRAD_BEFORE if type(event) is BackwardBegan else GRAD_AFTER, self.context.parameters
        trainer, is_alone = self.trainers.local.trainer, not parameters.has_other_trainer()
        # Another thread may free the gradients of its own models at any moment.
        is_safe = is_alone or not (trainer.is_shared or parameters.are_shared)
        if not is_safe or not parameters.source.shows_backward_gradients:
            return
        for tracked in list(self.optimizers.tracked.values()):
            if (optimizer := tracked.optimizer()) is not None and (is_alone or self._is_own(tracked, optimizer)):
                self._record_norm(signal, tracked.name, list(itertools.chain(*parameters.source.groups(optimizer))))
        if not self.optimizers.tracked:
            self._record_norm(signal, "", parameters.everything().tensors)

    def _is_own(self, tracked: TrackedOptimizer, optimizer: Optimizer) -> bool:
        if tracked.trainer is None:
            return self.trainers.own_parameter_ids().issuperset(map(id, held_by(optimizer)))
        return tracked.trainer == self.trainers.local.trainer.number

    def _record_norm(self, signal: Signal, optimizer: str, parameters: list[Tensor]) -> None:
        if parameters:
            gradients = self.context.parameters.source.gradients(parameters)
            self.core.gradient_norm(signal, optimizer, self.meter.tensors(gradients))
