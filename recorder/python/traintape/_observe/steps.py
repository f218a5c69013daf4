"""Finds where steps end: at an optimizer, at a scaler that skips one, or at changed weights."""

import itertools
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from traintape import _native, _torch
from traintape._native import Reading, Step
from traintape._observe import Context
from traintape._observe.outcomes import Outcomes
from traintape._observe.parameters import Gradients, Parameters
from traintape._observe.selection import Selection, Selections
from traintape._optimizers import Known, age_of_state, held_by, inner_optimizer
from traintape._patches import Undo, wrap

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
_INNER_CLIP = "_clip_grads_with_norm_"


@dataclass
class _Stepping:
    optimizer: Optimizer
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
        self._stepping: _Stepping | None = None
        #: The optimizers that have stepped since the last backward pass.
        self._stepped: set[str] = set()
        self._has_gradients = False
        self._has_begun = False
        self._scale: Reading | None = None
        self._clip_norm: Reading | None = None
        #: Without an optimizer: the step so far, with the gradients of its last backward pass.
        self._by_hand: Step | None = None
        #: Its tensors, since the model may be gone by the time that the program ends.
        self._last_selection: Selection | None = None
        self._is_told_of_steps = False

    def install(self) -> list[Undo]:
        guard = self._context.guard
        # Unlike other hooks these must also run under `torch.compile(optimizer.step)`.
        before = _torch.uncompiled(lambda *arguments: guard.run(self._before_step, *arguments))
        after = _torch.uncompiled(lambda optimizer, *_: guard.run(self._after_step, optimizer))
        # The inner function, where there is one, also sees a program that imported the outer by name.
        has_inner = hasattr(torch.nn.utils.clip_grad, _INNER_CLIP)
        clipping = (torch.nn.utils.clip_grad, _INNER_CLIP) if has_inner else (torch.nn.utils, "clip_grad_norm_")
        return [
            register_optimizer_step_pre_hook(before).remove,
            register_optimizer_step_post_hook(after).remove,
            wrap(torch.amp.GradScaler, "step", self._scaler_step),
            wrap(*clipping, self._clip),
            self._parameters.release,
        ]

    def _clip(self, clip: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        threshold = args[1] if args[1:] else kwargs.get("max_norm")
        self._clip_norm = self._context.guard.run(self._context.meter.number, threshold)
        return clip(*args, **kwargs)

    @property
    def is_repeating(self) -> bool:
        """Whether an optimizer is calling its closure again, as in a line search."""
        return self._stepping is not None and self._stepping.closure_calls > 1

    def before_pass(self, differentiable: bool) -> None:
        if self._by_hand is not None and not self._is_told_of_steps:
            self._end_by_hand(self._by_hand, only_if_changed=True)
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
        self._parameters.gradient_norms("grad_before")

    def after_backward(self, scale: Reading | None, returned: Gradients | None) -> None:
        self._has_gradients, self._scale = True, scale
        self._stepped.clear()
        self._parameters.gradient_norms("grad_after")
        if not self._context.optimizers and self._context.models.hidden_by is None:
            self._last_selection = selection = self._selections.everything()
            self._parameters.introduce(selection)
            self._by_hand = self._context.core.begin_step(None)
            self._parameters.gradients(self._by_hand, selection, scale, returned)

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
        self._by_hand = None
        selection, last, self._last_selection = self._selections.everything(), self._last_selection, None
        selection = last if last is not None and not selection.parameters else selection
        updates = [update for _, update in self._parameters.weights(step, selection, only_if_changed) if update]
        # Without snapshots a change cannot be seen, and each backward pass counts as a step.
        if only_if_changed and updates:
            step.only_if_changed(updates)
        self._parameters.introduce(selection)
        self._finish(step)

    def _finish(self, step: Step) -> None:
        if self._context.core.end_step(step):
            self._has_gradients = False
        self._context.meter.send()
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
        ours = {id(tensor) for tensor in models.scan().parameters.values()}
        if models.hidden_by is not None or any(id(tensor) in ours for tensor in held_by(optimizer)):
            return optimizers.add(optimizer)
        return None

    def _before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
        if self._stepping is not None and _torch.is_reentered("wrapper", sys._getframe()):
            self._stepping.depth += 1
            return None
        self._stepping = stepping = self._begin(optimizer)
        if stepping is None:
            return None
        # The first argument is the optimizer itself.
        if callable(kwargs.get("closure")):
            return args, {**kwargs, "closure": self._watching(kwargs["closure"], stepping)}
        if len(args) > 1 and callable(args[1]):
            return (args[0], self._watching(args[1], stepping), *args[2:]), kwargs
        self._take_gradients(stepping)
        return None

    def _begin(self, optimizer: Optimizer) -> _Stepping | None:
        known = self._recognise(optimizer)
        if known is None:
            return None
        self._by_hand = self._last_selection = None
        known.steps = known.steps if optimizer.state else 0
        self._context.on_training()
        return _Stepping(optimizer, known, self._context.core.begin_step(known.name))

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
        meter, step, optimizer = self._context.meter, stepping.step, stepping.optimizer
        opens_step = not self._stepped or stepping.known.name in self._stepped
        if opens_step:
            self._stepped.clear()
        stepping.selection = selection = self._selections.of_optimizer(stepping.known, with_the_rest=opens_step)
        self._context.optimizers.describe(optimizer, stepping.known)
        for number, group in enumerate(optimizer.param_groups):
            if group.get("lr") is not None and (rate := meter.number(group["lr"])):
                step.rate(number, rate)
        if self._scale is not None:
            step.signal("loss_scale", self._scale)
        if self._clip_norm is not None:
            step.signal("clip_norm", self._clip_norm)
            self._clip_norm = None
        # A scaler leaves these on a fused optimizer, which unscales and skips by itself.
        still_scaled, found_inf = getattr(optimizer, "grad_scale", None), getattr(optimizer, "found_inf", None)
        if found_inf is not None and (flag := meter.number(found_inf)):
            step.skipped_if(flag)
        self._parameters.introduce(selection)
        own_scale = None if still_scaled is None else meter.number(still_scaled)
        if own_scale is self._scale:
            self._parameters.gradients(step, selection, own_scale)
            return selection
        # A scaler unscales only the gradients that the optimizer holds.
        for is_own, parameters in itertools.groupby(
            selection.parameters, lambda own: own.place is not None and own.place.known is stepping.known
        ):
            self._parameters.gradients(step, Selection(list(parameters)), own_scale if is_own else self._scale)
        return selection

    def _after_step(self, optimizer: Optimizer) -> None:
        stepping = self._stepping
        if stepping is None:
            return
        stepping.depth -= 1
        if stepping.depth == 0 and optimizer is stepping.optimizer:
            self._stepping = None
            self._end(stepping)

    def _end(self, stepping: _Stepping) -> None:
        selection = stepping.selection or self._take_gradients(stepping)
        self._parameters.weights(stepping.step, selection, measure=False)
        self._context.optimizers.count_step(stepping.known)
        age = age_of_state(stepping.optimizer, stepping.known)
        if age is not None and (reading := self._context.meter.number(age)):
            stepping.step.signal("optimizer_steps", reading)
        if torch.cuda.is_initialized() and stepping.step.is_detailed:
            stepping.step.signal("device_memory", _native.read_number(torch.cuda.memory_allocated()))
        self._stepped.add(stepping.known.name)
        self._finish(stepping.step)

    def _scaler_step(self, step: Callable[..., Any], scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        """A step that the scaler skips fires no hook, and would pass for accumulation."""
        before = self._context.optimizers.steps
        result = step(scaler, optimizer, *args, **kwargs)
        if self._context.optimizers.steps == before and self._stepping is None and scaler.is_enabled():
            self._context.guard.run(self._skip, optimizer)
        return result

    def _skip(self, optimizer: Any) -> None:
        if stepping := self._begin(inner_optimizer(optimizer)):
            stepping.step.skipped_if(_native.read_number(1))
            self._end(stepping)
