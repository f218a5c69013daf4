"""The source of events for module calls in eager mode.

An ordinary call within another one begins and ends in `calls.rs`. All others come here.
"""

import operator
import sys
import traceback
from collections.abc import Callable
from threading import get_ident
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from traintape import _native, _torch
from traintape._capture import global_hooks
from traintape._capture.passes import COMPILED, enter_pass
from traintape._capture.taps import Taps
from traintape._inspect.nested import tensors_in
from traintape._inspect.objects import is_tensor, is_training, parameters_in
from traintape._native import Call, NativeHook, Pass, Reading, Tap
from traintape._runtime.context import Context
from traintape._runtime.events import (
    CompiledModuleRan,
    DropoutCalled,
    ForeignModuleReturned,
    InputsSeen,
    ModelAboutToRun,
    ModuleReturned,
    OutermostCallStarting,
    OutputSeen,
)
from traintape._runtime.observers import Observer
from traintape._runtime.patches import Undo, wrap

_is_leaf = operator.attrgetter("is_leaf")


class EagerCalls(Observer):
    def __init__(self, context: Context, taps: Taps) -> None:
        super().__init__(context)
        self._taps = taps
        #: The calls that are running on each thread, the outermost first.
        self._stacks: dict[int, list[Call]] = {}
        self._return_subscribers = context.events.subscribers[ModuleReturned]
        self.native = _native.Calls(
            taps.activations,
            self._stacks,
            (self.models.layers, self.models.foreign.entries),
            self._return_subscribers,
            get_ident,
            _torch.MODE_CHECKS,
            _torch.graph_task_id,
        )
        #: The passes whose first call had no positional tensor, and has not returned yet.
        self._awaiting_inputs: set[int] = set()
        self._latest_pass: Pass | None = None
        #: False during an outermost call whose inner calls are not reported.
        self.sees_inner_calls = True

    def install(self) -> list[Undo]:
        if not _torch.HOOKS_SHOW_KEYWORDS:
            self.guard.unseen("keyword inputs", "this version of PyTorch does not show keyword arguments to hooks")
        if _torch.NODE_TYPE is not None:
            _native.free_graphs_in_a_loop(_torch.NODE_TYPE)
        before = NativeHook(self.guard.native, self.native.begin_inner, self.before_call)
        after = NativeHook(self.guard.native, self.native.end_inner, self.after_call)
        return [
            global_hooks.calls.subscribe(before, after),
            *(wrap(torch.nn.functional, name, self._dropout) for name in ("dropout", "dropout2d")),
        ]

    def origin_of(self, error: BaseException) -> str | None:
        """The innermost recorded module that an exception came through."""
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        names = (self.models.layers.get(id(module)) for module in _torch.modules_called_in(reversed(frames)))
        layer = next(filter(None, names), call.layer if (call := self.innermost()) else None)
        return None if layer is None else layer.name

    def innermost(self) -> Call | None:
        """The recorded call that this thread is in."""
        stack = self._stacks.get(get_ident())
        return stack[-1] if stack else None

    def _dropout(self, dropout: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
        """The function is in training mode unless it is told otherwise, whatever mode its caller is in."""
        if self.sees_inner_calls and (call := self.innermost()) and not (call.layer.has_modes or call.is_recomputed):
            given = {"p": 0.5, "training": True} | dict(zip(("p", "training"), args[1:], strict=False)) | kwargs
            if type(given["p"]) is float and given["p"] > 0 and type(training := given["training"]) is bool:
                self.guard.run(self.emit, DropoutCalled, call.pass_, call.layer, call.module, training)
        return dropout(*args, **kwargs)

    def before_call(self, module: Module, args: tuple[Any, ...]) -> None:
        stack = self._stacks.setdefault(get_ident(), [])
        if stack and stack[0].module is module and not _torch.is_reentered(_torch.MODULE_CALL, sys._getframe()):
            stack.clear()  # A KeyboardInterrupt skips the closing hooks.
        if not stack:
            self._before_outermost_call(module, args)
        elif layer := self.models.layers.get(id(module)) or self.models.identify(module, stack[-1].layer):
            self.native.begin(module, layer, stack[-1].pass_, tensors_in(args), _torch.is_in_backward(), None)

    def _before_outermost_call(self, module: Module, args: tuple[Any, ...]) -> None:
        """Such a call also shows which run its thread works for."""
        self.emit(OutermostCallStarting, module)
        layer = self.models.layers.get(id(module)) or self.models.identify(module, None)
        is_differentiable, is_recomputed = torch.is_grad_enabled(), _torch.is_in_backward()
        if layer is None:
            if self.models.foreign.get(module) and is_differentiable and not is_recomputed:
                self.threads.note_other_model()
            return
        if not self.threads.join(lambda: any(parameter.requires_grad for parameter in parameters_in(module))):
            return
        inputs = [args[0]] if len(args) == 1 and type(args[0]) is Tensor else tensors_in(args)
        is_chained = not all(map(_is_leaf, inputs))
        self.trainers.note_call(layer, is_differentiable and not is_recomputed, is_chained or is_recomputed)
        if is_recomputed:
            if repeated := self.core.current_pass(True) or self._latest_pass:
                self.native.begin(module, layer, repeated, inputs, True, None)
            return
        self.emit(ModelAboutToRun, is_differentiable)
        pass_, begins = enter_pass(self.context, layer, is_differentiable, is_training(module), is_chained)
        self._latest_pass = pass_
        readings: list[Reading] = []
        if begins and inputs:
            self.emit(InputsSeen, pass_, inputs, None, readings)
        elif begins:
            self._awaiting_inputs.add(pass_.id)
        self.native.begin(module, layer, pass_, inputs, False, readings[0] if readings else None)

    def after_call(self, module: Module, args: tuple[Any, ...], *rest: Any) -> None:
        # After an exception, PyTorch leaves the keyword arguments out.
        kwargs, output = rest if len(rest) == 2 else ({}, rest[0])
        stack = self._stacks.get(get_ident())
        if not stack:
            if self.threads.has_current():
                self.emit(ForeignModuleReturned, module, args, output)
            return
        if stack[-1].module is not module and not any(call.module is module for call in stack):
            return
        while (call := stack.pop()).module is not module:
            pass
        self._record_tensors(call, kwargs, output, is_outermost=not stack)
        if not call.is_recomputed:
            if not (stack and is_tensor(output)):
                self.emit(OutputSeen, call.pass_, output, not stack)
            if call.layer.is_compiled and not call.has_inner_calls:
                self.guard.unseen("activations", COMPILED)
                self.emit(CompiledModuleRan, call.pass_, module)
            if self._return_subscribers and output is not None:
                callers = [caller.module for caller in stack]
                self.emit(ModuleReturned, call.pass_, call.layer, call.number, module, args, kwargs, output, callers)

    def _record_tensors(self, call: Call, kwargs: dict[str, Any], output: Any, is_outermost: bool) -> None:
        keyword_inputs = tensors_in(kwargs) if kwargs else []
        if is_outermost and call.pass_.id in self._awaiting_inputs:
            self._awaiting_inputs.remove(call.pass_.id)
            self.emit(InputsSeen, call.pass_, keyword_inputs, kwargs, [])
        if call.number is not None:
            if keyword_inputs:
                self.native.record(call, keyword_inputs, are_outputs=False)
            self.native.record(call, tensors_in(output), are_outputs=True)
        elif is_outermost:
            # A gradient that reaches the pass makes it a training pass, even if its tensors are not recorded.
            for tensor in tensors_in(output):
                if tensor.requires_grad:
                    self._taps.attach(tensor, Tap(call.pass_))
        if is_outermost:
            # Between outermost calls, the program may change a tensor without autograd knowing.
            self._taps.activations.forget()
