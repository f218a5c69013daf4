"""Takes the hooks off a model's inner modules, in the training passes that `every` skips.

PyTorch calls a module more slowly as soon as there is any global hook, even one that does nothing. So between steps,
`Module.__call__` is wrapped. The wrapper runs the hooks for the model itself, and takes them out while the model runs.
"""

from collections.abc import Callable
from threading import get_ident
from typing import Any

import torch
from torch.nn import Module

from traintape import _torch
from traintape._capture import global_hooks
from traintape._capture.calls import EagerCalls
from traintape._inspect.objects import is_training, stored
from traintape._runtime.context import Context
from traintape._runtime.events import (
    BackwardEnded,
    LossComputed,
    LossesNamed,
    ModuleReturned,
    OptimizerStepped,
    OutermostCallStarting,
    PassBegan,
)
from traintape._runtime.observers import Observer, on
from traintape._runtime.patches import Undo, wrap_function


class SkippedPasses(Observer):
    def __init__(self, context: Context, calls: EagerCalls) -> None:
        super().__init__(context)
        self._calls = calls
        self._return_subscribers = context.events.subscribers[ModuleReturned]
        #: Holds the wrapper's undo while it is in place. A list, so that only one thread can take it.
        self._wrapped: list[Undo] = []
        self._has_ended = False
        self._threads_that_call: set[int] = set()
        #: Since the last backward pass. A second pass, or a call after a loss, is likely to be an evaluation.
        self._passes, self._has_loss = 0, False
        #: The terms of a loss are recorded at every step, and inner modules may give them their names.
        self._names_losses_within = self._has_loss_terms = False

    def install(self) -> list[Undo]:
        return [self._end]

    def _end(self) -> None:
        self._has_ended = True
        self._unwrap()

    def _wrap(self) -> None:
        # Compiled code depends on the hooks that there are, and would be compiled again.
        if not (self._wrapped or self._has_ended or _torch.has_compiled()) and len(self._threads_that_call) == 1:
            self._wrapped.append(wrap_function(Module.__call__, self._call))  # type: ignore[arg-type]

    def _unwrap(self) -> None:
        try:
            undo = self._wrapped.pop()
        except IndexError:
            return
        undo()

    @on(OptimizerStepped)
    def _after_step(self, _: OptimizerStepped) -> None:
        self._wrap()

    @on(OutermostCallStarting)
    def _note_thread(self, _: OutermostCallStarting) -> None:
        if not _torch.is_in_backward():  # A device's thread works while the program's own waits.
            self._threads_that_call.add(get_ident())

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

    def _call(self, call: Callable[..., Any], module: Module, /, *args: Any, **kwargs: Any) -> Any:
        if id(module) not in self.models.layers:
            if _torch.has_compiled():
                self._unwrap()
            return call(module, *args, **kwargs)
        self._unwrap()
        try:
            if self.guard.run(self._has_nothing_to_record_within, module):
                return global_hooks.call_without_inner_hooks(call, module, args, kwargs)
            return call(module, *args, **kwargs)
        finally:
            self._wrap()

    def _has_nothing_to_record_within(self, module: Module) -> bool:
        """An evaluation keeps its hooks, and so does a model in eval mode, since their layers' modes matter."""
        if self.core.next_is_detailed or self._return_subscribers or self._calls.innermost() is not None:
            return False
        is_first_pass = self._passes <= self.core.is_in_pass() and not self._has_loss
        is_training_pass = _torch.is_in_backward() or (is_first_pass and self._threads_that_call == {get_ident()})
        return (
            is_training_pass
            and torch.is_grad_enabled()
            and is_training(module)
            and not (self._names_losses_within and self._has_loss_terms)
            # The module's own hooks would run in another order with the recorder's.
            and not any(stored(module, table) for table in _torch.HOOKS_OF_A_MODULE)
            and global_hooks.has_one_subscriber()
            and not _torch.has_compiled()
        )
