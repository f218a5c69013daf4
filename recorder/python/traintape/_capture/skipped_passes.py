"""Tells the passes that `every` skips in which no inner call need be seen."""

import torch
from torch.nn import Module

from traintape import _torch
from traintape._capture.calls import EagerCalls
from traintape._inspect.objects import is_training
from traintape._runtime.context import Context
from traintape._runtime.events import BackwardEnded, LossComputed, LossesNamed, ModuleReturned, PassBegan
from traintape._runtime.observers import Observer, on


class SkippedPasses(Observer):
    def __init__(self, context: Context, calls: EagerCalls) -> None:
        super().__init__(context)
        self._calls = calls
        self._return_subscribers = context.events.subscribers[ModuleReturned]
        #: Since the last backward pass. A second pass, or a call after a loss, is likely to be an evaluation.
        self._passes, self._has_loss = 0, False
        #: The terms of a loss are recorded at every step, and inner modules may give them their names.
        self._names_losses_within = self._has_loss_terms = False

    @on(PassBegan)
    def _count_pass(self, event: PassBegan) -> None:
        self._passes += event.pass_.is_differentiable

    @on(LossComputed)
    def _note_loss(self, event: LossComputed) -> None:
        self._has_loss |= event.pass_.is_differentiable

    @on(LossesNamed)
    def _note_names(self, _: LossesNamed) -> None:
        self._names_losses_within |= self._calls.innermost() is not None

    @on(BackwardEnded)
    def _after_backward(self, event: BackwardEnded) -> None:
        self._passes, self._has_loss = 0, False
        self._has_loss_terms |= bool(event.terms)

    def has_nothing_to_record_within(self, module: Module) -> bool:
        """Before a module's call. In an evaluation, and in a model in eval mode, the layers' modes matter."""
        if self.core.next_is_detailed or self._return_subscribers or self._calls.innermost() is not None:
            return False
        is_first_pass = self._passes <= self.core.is_in_pass() and not self._has_loss
        return (
            id(module) in self.models.layers
            and (is_first_pass or _torch.is_in_backward())
            and torch.is_grad_enabled()
            and is_training(module)
            and not (self._names_losses_within and self._has_loss_terms)
        )
