"""The source of events for steps. A step ends at an optimizer, at a scaler that skips it, or at changed weights."""

import itertools
import sys
from collections.abc import Callable
from dataclasses import dataclass
from threading import get_ident
from typing import Any

import torch
from torch.optim import Optimizer

from traintape import _native, _torch
from traintape._capture import global_hooks
from traintape._capture.global_hooks import Arguments
from traintape._capture.optimizers import TrackedOptimizer, held_by, state_of
from traintape._capture.parameters import Selection
from traintape._inspect.objects import attributes, stored
from traintape._inspect.wrappers import inner_optimizer
from traintape._native import Reading, Step
from traintape._runtime.context import Context
from traintape._runtime.events import (
    BackwardEnded,
    GradientsReady,
    ModelAboutToRun,
    ModelsChanged,
    OptimizerStepped,
    OptimizerStepping,
    OwnerDied,
    ParametersSelected,
    PieceStepping,
    SplitStepBegan,
    SplitStepEnded,
    StepMeasured,
    WeightsChanged,
    WeightsChanging,
)
from traintape._runtime.observers import Observer, on
from traintape._runtime.patches import Undo, wrap
from traintape._runtime.trainers import OfTrainer


@dataclass
class _RunningStep:
    tracked: TrackedOptimizer
    step: Step
    #: Above 1 while a subclass's `step` calls that of its base class.
    depth: int = 1
    closure_calls: int = 0
    selection: Selection | None = None
    #: How many of its pieces have stepped. None unless a library splits the step.
    pieces: int | None = None


class Steps(Observer):
    #: The optimizers that have stepped since the last backward pass.
    _stepped = OfTrainer[set[str]](set)
    _has_gradients = OfTrainer(bool)
    _loss_scale = OfTrainer[Reading | None](lambda: None)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._parameters = context.parameters
        #: By thread.
        self._running: dict[int, _RunningStep] = {}
        self._has_selected_parameters = False
        #: In a loop without an optimizer: the step so far, with the gradients of its last backward pass.
        self._manual_step: Step | None = None
        #: Its parameters, for a last look at them if their model dies before another pass.
        self._manual_selection: Selection | None = None
        #: Whether the program ends its steps with `tape.step()`.
        self._are_steps_declared = False

    def install(self) -> list[Undo]:
        return [
            global_hooks.steps.subscribe(self.guard(self._before_step), self.guard(self._after_step)),
            wrap(torch.amp.GradScaler, "step", self._scaler_step),
            self._release,
        ]

    def _release(self) -> None:
        self._manual_selection = None
        self._running.clear()

    def is_repeating(self) -> bool:
        """Whether an optimizer is calling its closure again, as in a line search."""
        running = self._running.get(get_ident())
        return running is not None and running.closure_calls > 1

    def close(self) -> None:
        """Keeps the step that the run ended in."""
        self._look_for_manual_step()
        selection = self._parameters.everything()
        self.emit(ParametersSelected, selection)
        if self._has_gradients:
            step = self.core.begin_step(None)
            step.unfinished()
            self._send_gradients(step, selection, self._loss_scale)
            self._end_in_core(step)

    def report_measured(self) -> None:
        for outcome in self.core.take_outcomes():
            self.emit(StepMeasured, *outcome)

    def _send_gradients(self, step: Step, selection: Selection, loss_scale: Reading | None) -> None:
        self.emit(GradientsReady, step, selection, self._parameters.source.gradients(selection.tensors), loss_scale)

    def _end_in_core(self, step: Step) -> None:
        if self.core.end_step(step):
            self._has_gradients = False
        self.meter.send()

    @on(ModelsChanged)
    def _models_changed(self, _: ModelsChanged) -> None:
        self._has_selected_parameters = False

    @on(ModelAboutToRun)
    def _before_model(self, event: ModelAboutToRun) -> None:
        if self._manual_step is not None:
            self._look_for_manual_step()
        if event.is_differentiable:
            if self.optimizers.tracked:
                self.context.on_training()
            if not self._has_selected_parameters:
                self._has_selected_parameters = True
                self.emit(ParametersSelected, self._parameters.everything())

    @on(BackwardEnded)
    def _after_backward(self, event: BackwardEnded) -> None:
        self._has_gradients, self._loss_scale = True, event.loss_scale
        self._stepped.clear()
        if not self.optimizers.tracked and not self._parameters.source.has_own_optimizer:
            self._begin_manual_step(event)

    @on(OwnerDied)
    def _owner_died(self, event: OwnerDied) -> None:
        selection = self._manual_selection
        if selection is not None and event.owner_id in selection.listing.owners:
            self._manual_selection = None
            if self._manual_step is not None and not self._are_steps_declared:
                self.guard.run(self._measure_manual_step, self._manual_step, selection, False)
        # A step that has raised is left behind.
        for thread, running in self._running.copy().items():
            if running.tracked.optimizer() is None:
                self._running.pop(thread, None)

    # Steps without an optimizer

    def _begin_manual_step(self, backward: BackwardEnded) -> None:
        selection = self._parameters.everything()
        self._manual_selection = Selection(selection.listing, selection.tensors, {})
        self.emit(ParametersSelected, selection)
        self._manual_step = step = self.core.begin_step(None)
        if backward.returned is None:
            self._send_gradients(step, selection, backward.loss_scale)
        else:
            gradients = [backward.returned.get(id(tensor)) for tensor in selection.tensors]
            self.emit(GradientsReady, step, selection, gradients, backward.loss_scale)
        self.emit(WeightsChanging, selection, None)

    def _look_for_manual_step(self) -> None:
        if self._manual_step is not None and not self._are_steps_declared:
            self._end_manual_step(self._manual_step, is_certain=False)

    def end_step(self) -> None:
        """The program says that a step is over."""
        if self._stepped and self.core.current_pass(True) is None:
            return
        self._are_steps_declared = True
        step = self._manual_step
        if step is None:
            step = self.core.begin_step(None)
            if self._has_gradients:
                self._send_gradients(step, self._parameters.everything(), self._loss_scale)
        self._end_manual_step(step, is_certain=True)

    def _end_manual_step(self, step: Step, is_certain: bool) -> None:
        selection = self._parameters.everything()
        self._measure_manual_step(step, selection, is_certain)
        self.emit(ParametersSelected, selection)
        self.report_measured()

    def _measure_manual_step(self, step: Step, selection: Selection, is_certain: bool) -> None:
        self._manual_step = self._manual_selection = None
        self.emit(WeightsChanged, step, selection, is_certain)
        self._end_in_core(step)

    # An optimizer's steps

    def _adopt(self, optimizer: Optimizer) -> TrackedOptimizer | None:
        """Tracks an optimizer that was not given to the recording, if it steps the recorded parameters."""
        is_own = held_by(optimizer) and self._parameters.source.is_stepped_by(optimizer) and self.threads.join()
        return self.optimizers.add(optimizer) if is_own else None

    def _before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
        thread = get_ident()
        if thread in self._running:
            if self._running[thread].pieces is not None:
                return None
            if _torch.is_reentered(_torch.OPTIMIZER_STEP, sys._getframe()):
                self._running[thread].depth += 1
                return None
            self._running.pop(thread, None)
        running = self._begin(optimizer)
        if running is None:
            return None
        self._running[thread] = running
        # The first argument is the optimizer itself.
        if callable(kwargs.get("closure")):
            return args, {**kwargs, "closure": self._watching(kwargs["closure"], running)}
        if len(args) > 1 and callable(args[1]):
            return (args[0], self._watching(args[1], running), *args[2:]), kwargs
        self._before_update(running)
        return None

    def _begin(self, optimizer: Optimizer) -> _RunningStep | None:
        tracked = self.optimizers.tracked.get(id(optimizer)) or self._adopt(optimizer)
        if tracked is None or not self.threads.join():
            return None
        self.threads.note_trainer()
        tracked.trainer = self.trainers.note_update().number
        self._manual_step = self._manual_selection = None
        if not state_of(optimizer):
            tracked.steps = 0
        self.context.on_training()
        return _RunningStep(tracked, self.core.begin_step(tracked.name))

    def _watching(self, closure: Callable[..., Any], running: _RunningStep) -> Callable[..., Any]:
        def watched(*args: Any, **kwargs: Any) -> Any:
            running.closure_calls += 1
            loss = closure(*args, **kwargs)
            if running.closure_calls == 1:
                self.guard.run(self._before_update, running)
            return loss

        return watched

    def _before_update(self, running: _RunningStep) -> Selection:
        """The gradients are there now, and the update may overwrite them."""
        step, tracked, optimizer = running.step, running.tracked, running.tracked.optimizer()
        assert optimizer is not None
        is_first_of_step = not self._stepped or tracked.name in self._stepped
        if is_first_of_step:
            self._stepped.clear()
        with_the_rest = is_first_of_step and (step.is_detailed or step.prepares_next)
        running.selection = selection = self._parameters.of_optimizer(tracked, with_the_rest)
        self.optimizers.describe(optimizer, tracked)
        self.emit(OptimizerStepping, step, optimizer, self._loss_scale)
        # A scaler leaves these two on a fused optimizer, which unscales and skips by itself.
        own = attributes(optimizer)
        if "found_inf" in own and (flag := self.meter.number(own["found_inf"])):
            step.skipped_if(flag)
        own_scale = self.meter.number(own["grad_scale"]) if "grad_scale" in own else None
        self.emit(ParametersSelected, selection)
        if step.is_detailed:
            self.emit(WeightsChanging, selection, tracked)
        if own_scale is self._loss_scale:
            self._send_gradients(step, selection, own_scale)
            return selection
        # A scaler unscales only the gradients that the optimizer holds.
        for is_own, pairs in itertools.groupby(selection.pairs(), lambda pair: pair[0].is_held_by(tracked)):
            self._send_gradients(step, Selection.of(pairs), own_scale if is_own else self._loss_scale)
        return selection

    def _after_step(self, optimizer: Optimizer) -> None:
        if (running := self._running.get(get_ident())) is None or running.pieces is not None:
            return
        running.depth -= 1
        if running.depth == 0 and optimizer is running.tracked.optimizer():
            del self._running[get_ident()]
            self._end(running, optimizer)

    def _end(self, running: _RunningStep, optimizer: Optimizer) -> None:
        step, tracked = running.step, running.tracked
        self.emit(WeightsChanged, step, running.selection or self._before_update(running), True)
        self.optimizers.count_step(tracked)
        self.emit(OptimizerStepped, step, optimizer, tracked)
        self._stepped.add(tracked.name)
        self._end_in_core(step)
        self.report_measured()

    def _scaler_step(self, step: Callable[..., Any], scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        """A step that the scaler skips fires no hook, and would look like gradient accumulation."""
        before = self.optimizers.steps
        result = step(scaler, optimizer, *args, **kwargs)
        is_skipped = self.optimizers.steps == before and get_ident() not in self._running
        if is_skipped and stored(scaler, _torch.SCALER_IS_ENABLED):
            self.guard.run(self._skip, optimizer)
        return result

    def _skip(self, optimizer: Any) -> None:
        optimizer = inner_optimizer(optimizer)
        if running := self._begin(optimizer):
            running.step.skipped_if(_native.read_number(1))
            self._end(running, optimizer)

    # Steps that a library splits

    @on(SplitStepBegan)
    def _begin_split(self, event: SplitStepBegan) -> None:
        if id(event.optimizer) not in self.optimizers.tracked:
            self.optimizers.add(event.optimizer)
        if running := self._begin(event.optimizer):
            self._running[get_ident()], running.pieces = running, 0
            self._before_update(running)

    @on(PieceStepping)
    def _before_piece(self, event: PieceStepping) -> None:
        running = self._running.get(get_ident())
        if running is not None and running.pieces is not None and running.selection is not None:
            running.pieces += 1
            piece = Selection.of(pair for pair in running.selection.pairs() if id(pair[1]) in event.tensor_ids)
            self._send_gradients(running.step, piece, event.scale)

    @on(SplitStepEnded)
    def _end_split(self, event: SplitStepEnded) -> None:
        running = self._running.pop(get_ident(), None)
        if running is not None and not event.has_raised and (optimizer := running.tracked.optimizer()) is not None:
            running.step.skipped_if(_native.read_number(not running.pieces))
            self._end(running, optimizer)
