"""Finds where steps end: at an optimizer, at a scaler that skips one, or at changed weights."""

import itertools
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer

from traintape import _native, _torch
from traintape._capture import global_hooks
from traintape._capture.global_hooks import Arguments
from traintape._capture.optimizers import Known, age_of_state, groups_of, held_by, inner_optimizer, state_of
from traintape._capture.selection import Selection, Selections
from traintape._inspect.objects import attributes, stored
from traintape._native import Reading, Step
from traintape._runtime.context import Context
from traintape._runtime.patches import Undo, wrap
from traintape._signals.outcomes import Outcomes
from traintape._signals.parameters import Gradients, Parameters

_INNER_CLIP = "_clip_grads_with_norm_"


@dataclass
class _Stepping:
    known: Known
    step: Step
    depth: int = 1
    closure_calls: int = 0
    selection: Selection | None = None


class Steps:
    def __init__(self, context: Context, outcomes: Outcomes) -> None:
        self._context, self._outcomes = context, outcomes
        self._selections = Selections(context)
        self._parameters = Parameters(context, self._selections)
        #: By thread.
        self._stepping: dict[int, _Stepping] = {}
        #: The optimizers that have stepped since the last backward pass.
        self._stepped: set[str] = set()
        self._has_gradients = False
        self._has_begun = False
        self._scale: Reading | None = None
        self._clip_norm: Reading | None = None
        #: Without an optimizer: the step so far, with the gradients of its last backward pass.
        self._by_hand: Step | None = None
        #: Its parameters, for a last look at them if their model dies before another pass.
        self._last_selection: Selection | None = None
        self._is_told_of_steps = False
        context.models.on_death = context.optimizers.on_death = self._on_death

    def install(self) -> list[Undo]:
        guard = self._context.guard
        # The inner function, where there is one, also sees a program that imported the outer by name.
        has_inner = hasattr(torch.nn.utils.clip_grad, _INNER_CLIP)
        clipping = (torch.nn.utils.clip_grad, _INNER_CLIP) if has_inner else (torch.nn.utils, "clip_grad_norm_")
        return [
            global_hooks.steps.subscribe(guard(self._before_step), guard(self._after_step)),
            wrap(torch.amp.GradScaler, "step", self._scaler_step),
            wrap(*clipping, self._clip),
            self._release,
        ]

    def _release(self) -> None:
        self._last_selection = None
        self._stepping.clear()
        self._parameters.release()

    def _on_death(self, owner: int) -> None:
        last = self._last_selection
        if last is not None and owner in last.listing.owners:
            self._last_selection = None
            if self._by_hand is not None and not self._is_told_of_steps:
                self._context.guard.run(self._measure_by_hand, self._by_hand, last, True)
        # A step that has raised is left behind.
        for thread, stepping in self._stepping.copy().items():
            if stepping.known.optimizer() is None:
                self._stepping.pop(thread, None)
        self._parameters.forget_owner(owner)
        self._selections.forget()

    def _clip(self, clip: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._context.threads.has_current():
            threshold = args[1] if args[1:] else kwargs.get("max_norm")
            self._clip_norm = self._context.guard.run(self._context.meter.number, threshold)
        return clip(*args, **kwargs)

    @property
    def is_repeating(self) -> bool:
        """Whether an optimizer is calling its closure again, as in a line search."""
        stepping = self._stepping.get(threading.get_ident())
        return stepping is not None and stepping.closure_calls > 1

    def before_pass(self, differentiable: bool) -> None:
        if self._by_hand is not None and not self._is_told_of_steps:
            self._end_by_hand(self._by_hand, only_if_changed=True)
        self._parameters.snapshots.before_activations()
        self._outcomes.report()
        if differentiable and self._context.optimizers:
            self._context.on_training()
        if differentiable and not self._has_begun:
            self._has_begun = True
            self._parameters.introduce(self._selections.everything())

    def models_changed(self, from_scratch: bool) -> None:
        self._has_begun = False
        self._selections.forget()
        if from_scratch:
            self._parameters.release()

    def before_backward(self) -> None:
        self._parameters.snapshots.before_activations()
        self._parameters.gradient_norms("grad_before")

    def after_backward(self, scale: Reading | None, returned: Gradients | None) -> None:
        self._has_gradients, self._scale = True, scale
        self._stepped.clear()
        self._parameters.gradient_norms("grad_after")
        if not self._context.optimizers and self._context.models.hidden_by is None:
            selection = self._selections.everything()
            self._last_selection = Selection(selection.listing, selection.tensors)
            self._parameters.introduce(selection)
            self._by_hand = self._context.core.begin_step(None)
            self._parameters.gradients(self._by_hand, selection, scale, returned)
            self._parameters.before_change(selection, by=None)

    def end_step(self) -> None:
        """The user says that a step is over."""
        if self._stepped and self._context.core.current_pass(True) is None:
            return
        self._is_told_of_steps = True
        step = self._by_hand
        if step is None:
            step = self._context.core.begin_step(None)
            if self._has_gradients:
                self._parameters.gradients(step, self._selections.everything(), self._scale)
        self._end_by_hand(step, only_if_changed=False)

    def _end_by_hand(self, step: Step, only_if_changed: bool) -> None:
        selection = self._selections.everything()
        self._measure_by_hand(step, selection, only_if_changed)
        self._parameters.introduce(selection)
        self._outcomes.collect()

    def _measure_by_hand(self, step: Step, selection: Selection, only_if_changed: bool) -> None:
        self._by_hand = self._last_selection = None
        updates = [update for _, update in self._parameters.weights(step, selection, only_if_changed) if update]
        # Without snapshots a change cannot be seen, and each backward pass counts as a step.
        if only_if_changed and updates:
            step.only_if_changed(updates)
        self._hand_over(step)

    def _hand_over(self, step: Step) -> None:
        self._parameters.snapshots.give_back()
        if self._context.core.end_step(step):
            self._has_gradients = False
        self._context.meter.send()

    def _finish(self, step: Step) -> None:
        self._hand_over(step)
        self._outcomes.collect()

    def close(self) -> None:
        """Keeps the step that the run ended in."""
        self._outcomes.is_closing = True
        self.before_pass(differentiable=False)
        self._parameters.introduce(self._selections.everything())
        if self._has_gradients:
            step = self._context.core.begin_step(None)
            step.unfinished()
            self._parameters.gradients(step, self._selections.everything(), self._scale)
            self._finish(step)

    def _recognise(self, optimizer: Optimizer) -> Known | None:
        optimizers = self._context.optimizers
        if known := optimizers.get(optimizer):
            return known
        models = self._context.models
        held, ours = held_by(optimizer), models.parameter_ids()
        is_hidden = models.hidden_by is not None and self._context.threads.has_current()
        if held and (is_hidden or any(id(tensor) in ours for tensor in held)) and self._context.threads.join():
            return optimizers.add(optimizer)
        return None

    def _before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
        thread = threading.get_ident()
        if thread in self._stepping and _torch.is_reentered("wrapper", sys._getframe()):
            self._stepping[thread].depth += 1
            return None
        self._stepping.pop(thread, None)
        stepping = self._begin(optimizer)
        if stepping is None:
            return None
        self._stepping[thread] = stepping
        # The first argument is the optimizer itself.
        if callable(kwargs.get("closure")):
            return args, {**kwargs, "closure": self._watching(kwargs["closure"], stepping)}
        if len(args) > 1 and callable(args[1]):
            return (args[0], self._watching(args[1], stepping), *args[2:]), kwargs
        self._take_gradients(stepping)
        return None

    def _begin(self, optimizer: Optimizer) -> _Stepping | None:
        known = self._recognise(optimizer)
        if known is None or not self._context.threads.join():
            return None
        self._context.threads.note_trainer()
        self._by_hand = self._last_selection = None
        known.steps = known.steps if state_of(optimizer) else 0
        self._context.on_training()
        return _Stepping(known, self._context.core.begin_step(known.name))

    def _watching(self, closure: Callable[..., Any], stepping: _Stepping) -> Callable[..., Any]:
        def watched(*args: Any, **kwargs: Any) -> Any:
            stepping.closure_calls += 1
            loss = closure(*args, **kwargs)
            if stepping.closure_calls == 1:
                self._context.guard.run(self._take_gradients, stepping)
            return loss

        return watched

    def _take_gradients(self, stepping: _Stepping) -> Selection:
        """Runs before the update, which may overwrite the gradients."""
        meter, step, optimizer = self._context.meter, stepping.step, stepping.known.optimizer()
        assert optimizer is not None
        opens_step = not self._stepped or stepping.known.name in self._stepped
        if opens_step:
            self._stepped.clear()
        stepping.selection = selection = self._selections.of_optimizer(stepping.known, with_the_rest=opens_step)
        self._context.optimizers.describe(optimizer, stepping.known)
        for number, group in enumerate(groups_of(optimizer)):
            if rate := meter.number(group.get("lr")):
                step.rate(number, rate)
        if self._scale is not None:
            self._context.core.step_signal(step, "loss_scale", self._scale)
        if self._clip_norm is not None:
            self._context.core.step_signal(step, "clip_norm", self._clip_norm)
            self._clip_norm = None
        # A scaler leaves these on a fused optimizer, which unscales and skips by itself.
        own = attributes(optimizer)
        still_scaled, found_inf = own.get("grad_scale"), own.get("found_inf")
        if found_inf is not None and (flag := meter.number(found_inf)):
            step.skipped_if(flag)
        self._parameters.introduce(selection)
        if step.is_detailed:
            self._parameters.before_change(selection, by=stepping.known)
        own_scale = None if still_scaled is None else meter.number(still_scaled)
        if own_scale is self._scale:
            self._parameters.gradients(step, selection, own_scale)
            return selection
        # A scaler unscales only the gradients that the optimizer holds.
        for is_own, pairs in itertools.groupby(
            selection.pairs(), lambda pair: pair[0].place is not None and pair[0].place.known is stepping.known
        ):
            self._parameters.gradients(step, Selection.of(pairs), own_scale if is_own else self._scale)
        return selection

    def _after_step(self, optimizer: Optimizer) -> None:
        stepping = self._stepping.get(threading.get_ident())
        if stepping is None:
            return
        stepping.depth -= 1
        if stepping.depth == 0 and optimizer is stepping.known.optimizer():
            del self._stepping[threading.get_ident()]
            self._end(stepping, optimizer)

    def _end(self, stepping: _Stepping, optimizer: Optimizer) -> None:
        selection = stepping.selection or self._take_gradients(stepping)
        self._parameters.weights(stepping.step, selection, measure=False)
        self._context.optimizers.count_step(stepping.known)
        age = age_of_state(optimizer, stepping.known)
        if age is not None and (reading := self._context.meter.number(age)):
            self._context.core.step_signal(stepping.step, "optimizer_steps", reading)
        if torch.cuda.is_initialized() and stepping.step.is_detailed:
            self._context.core.step_signal(
                stepping.step, "device_memory", _native.read_number(torch.cuda.memory_allocated())
            )
        self._stepped.add(stepping.known.name)
        self._finish(stepping.step)

    def _scaler_step(self, step: Callable[..., Any], scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        """A step that the scaler skips fires no hook, and would pass for accumulation."""
        before = self._context.optimizers.steps
        result = step(scaler, optimizer, *args, **kwargs)
        is_skipped = self._context.optimizers.steps == before and threading.get_ident() not in self._stepping
        if is_skipped and stored(scaler, "_enabled"):
            self._context.guard.run(self._skip, optimizer)
        return result

    def _skip(self, optimizer: Any) -> None:
        optimizer = inner_optimizer(optimizer)
        if stepping := self._begin(optimizer):
            stepping.step.skipped_if(_native.read_number(1))
            self._end(stepping, optimizer)
