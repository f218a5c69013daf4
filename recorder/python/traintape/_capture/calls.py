"""Module calls, and the passes that they begin."""

import sys
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from traintape import _torch
from traintape._capture import global_hooks
from traintape._capture.extras import Extras
from traintape._capture.losses import Losses
from traintape._capture.models import Layer
from traintape._capture.steps import Steps
from traintape._capture.taps import Taps
from traintape._inspect.nested import tensors_in
from traintape._inspect.objects import is_tensor, is_training, members, modules_in, parameters_in
from traintape._inspect.wrappers import unwrapped, wrapped_by
from traintape._native import Call, Calls, Pass, Tap, free_graphs_in_a_loop
from traintape._runtime.context import COMPILED, Context
from traintape._runtime.patches import Undo, wrap
from traintape._signals.batches import Batches


class Forward:
    def __init__(
        self, context: Context, taps: Taps, batches: Batches, losses: Losses, steps: Steps, extras: Extras
    ) -> None:
        self._context, self._taps, self._batches = context, taps, batches
        self._losses, self._steps, self._extras = losses, steps, extras
        self._stacks: dict[int, list[Call]] = {}
        self._calls = Calls(
            taps.activations,
            self._stacks,
            context.models.layers,
            threading.get_ident,
            _torch.ODDITIES,
            _torch.graph_task_id,
        )
        #: The passes whose outermost call has shown no input so far.
        self._without_batch: set[int] = set()
        self._latest: Pass | None = None
        self._raised: tuple[int, str] | None = None

    def install(self) -> list[Undo]:
        guard = self._context.guard
        before = guard.native(self._calls.begin_inner, self._before_call)
        # The probe looks for a model within its wrappers, which is an inner call.
        is_probing = self._extras.probe.is_due
        after = guard.native(self._end_unless_probing if is_probing else self._calls.end_inner, self._after_call)
        if not global_hooks.SHOWS_KEYWORDS:
            guard.unseen("keyword inputs", "this PyTorch does not show keyword arguments to global hooks")
        if _torch.NODE_TYPE is not None:
            free_graphs_in_a_loop(_torch.NODE_TYPE)
        undo: list[Undo] = [
            global_hooks.calls.subscribe(before, after),
            self._taps.release,
            *(wrap(torch.nn.functional, name, self._dropout) for name in ("dropout", "dropout2d")),
        ]
        if hasattr(Module, "_replicate_for_data_parallel"):
            return [*undo, wrap(Module, "_replicate_for_data_parallel", self._replicate)]
        guard.unseen("replicas", "this PyTorch does not show DataParallel's replicas")
        return undo

    def _dropout(self, dropout: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
        """As a function it is on unless it is told otherwise, whatever mode its caller is in."""
        stack = self._stacks.get(threading.get_ident())
        if stack and not (call := stack[-1]).layer.has_modes and not call.is_recomputed:
            given = {"p": 0.5, "training": True} | dict(zip(("p", "training"), args[1:], strict=False)) | kwargs
            if type(given["p"]) is float and given["p"] > 0 and type(training := given["training"]) is bool:
                self._context.guard.run(
                    call.pass_.note_mode, call.layer.name, training, is_training(call.module) > training
                )
        return dropout(*args, **kwargs)

    def _replicate(self, replicate: Callable[[Module], Module], module: Module) -> Module:
        replica = replicate(module)
        self._context.guard.run(self._context.models.add_replica, replica, module)
        return replica

    def origin_of(self, error: BaseException) -> str | None:
        """The innermost recorded module that an exception came through."""
        if self._raised is not None and self._raised[0] == id(error):
            return self._raised[1]
        stack = self._stacks.get(threading.get_ident())
        return stack[-1].layer.name if stack else None

    def _before_call(self, module: Module, args: tuple[Any, ...]) -> None:
        models = self._context.models
        stack = self._stacks.setdefault(threading.get_ident(), [])
        if stack and stack[0].module is module and not _torch.is_reentered("_call_impl", sys._getframe()):
            stack.clear()  # A KeyboardInterrupt passes the closing hooks by.
        caller = stack[-1] if stack else None
        if caller is None and self._extras.discovery is not None:
            self._extras.discovery.before_call(module)
        layer = models.layers.get(id(module)) or models.identify(module, caller.layer if caller else None)
        if caller is None and not self._is_own_call(module, layer):
            return
        if layer is None:
            return
        inputs = [args[0]] if len(args) == 1 and type(args[0]) is Tensor else tensors_in(args)
        is_recomputed, begins = _torch.is_in_backward(), False
        if caller is not None:
            pass_ = caller.pass_
        elif is_recomputed:
            if (repeated := self._context.core.current_pass(True) or self._latest) is None:
                return
            pass_ = repeated
        else:
            pass_, begins = self._enter(module, layer, inputs)
        known = self._batches.begin_pass(pass_, inputs) if begins and inputs else None
        if begins and not inputs:
            self._without_batch.add(pass_.id)
        self._calls.begin(module, layer, pass_, inputs, is_recomputed, known)

    def _is_own_call(self, module: Module, layer: Layer | None) -> bool:
        """An outermost call also shows which run its thread works for."""
        threads = self._context.threads
        if layer is None:
            if self._context.models.strangers.get(module) and torch.is_grad_enabled() and not _torch.is_in_backward():
                threads.note_other_model()
            return False
        return threads.join(lambda: any(parameter.requires_grad for parameter in parameters_in(module)))

    def _enter(self, module: Module, layer: Layer, inputs: list[Tensor]) -> tuple[Pass, bool]:
        differentiable = torch.is_grad_enabled()
        self._steps.before_pass(differentiable)
        chained = not all(tensor.is_leaf for tensor in inputs)
        self._latest, begins = self._context.core.enter(layer.name, differentiable, is_training(module), chained)
        if begins and differentiable:
            self._extras.generators.sample(self._latest)
        return self._latest, begins

    def _end_unless_probing(self, *hook_arguments: Any) -> bool:
        return not self._extras.probe.is_due and self._calls.end_inner(*hook_arguments)

    def _after_call(self, module: Module, args: tuple[Any, ...], *rest: Any) -> None:
        # After an exception PyTorch leaves the keyword arguments out.
        kwargs, output = rest if len(rest) == 2 else ({}, rest[0])
        stack = self._stacks.get(threading.get_ident())
        if not stack or (stack[-1].module is not module and not any(call.module is module for call in stack)):
            if not stack and self._context.threads.has_current():
                self._losses.after_foreign_call(module, args, output)
            return
        while (call := stack.pop()).module is not module:
            pass
        if (
            output is None
            and (error := sys.exc_info()[1]) is not None
            and (self._raised is None or self._raised[0] != id(error))
        ):
            self._raised = (id(error), call.layer.name)

        keyword_inputs = tensors_in(kwargs) if kwargs else []
        if not stack and call.pass_.id in self._without_batch:
            self._without_batch.remove(call.pass_.id)
            self._batches.begin_pass(call.pass_, keyword_inputs, kwargs)
        if call.number is not None:
            if keyword_inputs:
                self._calls.record(call, keyword_inputs, are_outputs=False)
            self._calls.record(call, tensors_in(output), are_outputs=True)
        elif not stack:
            for tensor in tensors_in(output):
                if tensor.requires_grad:
                    self._taps.attach(tensor, Tap(call.pass_))
        if not call.is_recomputed and not (stack and is_tensor(output)):
            self._losses.after_call(call.pass_, output, is_outermost=not stack)
        if not call.has_inner_calls and not call.is_recomputed and call.layer.is_compiled:
            self._after_compiled(call)
        if not stack:
            # Between outermost calls, the program may change a tensor behind autograd's back.
            self._taps.activations.forget()
        probe = self._extras.probe
        if (
            probe.is_due
            and output is not None
            and not call.is_recomputed
            and all(wrapped_by(outer.module) is not None for outer in stack)
        ):
            with _torch.with_overrides():
                probe.after_call(unwrapped(module), call.layer.name, (args, kwargs), output, self._batches.batch_size)

    def _after_compiled(self, call: Call) -> None:
        self._context.guard.unseen("activations", COMPILED)
        for outer in modules_in(call.module):
            for _, inner in members(outer, "_modules"):
                if (layer := self._context.models.layers.get(id(inner))) is not None and layer.has_modes:
                    call.pass_.note_mode(layer.name, is_training(inner), is_training(outer) != is_training(inner))
