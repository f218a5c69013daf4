"""Module calls: their inputs and outputs, and the passes that they begin.

The hooks are global and filter by module. Hooks on the modules themselves would switch off fast
paths, and break `deepcopy`, `torch.save` and `torch.jit.script`.
"""

import functools
import inspect
import sys
import threading
import warnings
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.utils.hooks import RemovableHandle

from traintape import _torch
from traintape._models import Layer, is_compiled, unwrapped, wrapped_by
from traintape._native import Pass, Reading, Site
from traintape._nested import tensors_in
from traintape._observe import COMPILED, Context
from traintape._observe.batches import Batches
from traintape._observe.extras import Extras
from traintape._observe.losses import Losses
from traintape._observe.steps import Steps
from traintape._observe.taps import Tap, Taps
from traintape._patches import Undo, wrap

_GLOBAL_HOOK_WARNING = r"Using `torch\.compile\(module\)` when there are global hooks"


@dataclass(slots=True)
class _Call:
    module: Module
    layer: Layer
    pass_: Pass
    #: Which call of the layer this is in its pass; None if its tensors are not recorded.
    number: int | None
    inputs: int
    is_recomputed: bool
    awaits_batch: bool
    has_inner_calls: bool = False


@dataclass(slots=True)
class _Seen:
    """The last tensor that was measured, which is often the next one too."""

    tensor: weakref.ref[Tensor]
    version: int
    pass_id: int
    reading: Reading | None = None
    tap: Tap | None = None


def _silence_hook_warning() -> Undo:
    before = warnings.filters[:]
    warnings.filterwarnings("ignore", _GLOBAL_HOOK_WARNING, UserWarning)
    added = [entry for entry in warnings.filters if entry not in before]
    filters: Any = warnings.filters

    def undo() -> None:
        filters[:] = [entry for entry in filters if entry not in added]

    return undo


def _without_hooks(handles: list[RemovableHandle], call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A strict export fails while there is any global hook."""
    registries: list[Any] = [handle.hooks_dict_ref() for handle in handles]
    hooks = [registry.pop(handle.id) for registry, handle in zip(registries, handles, strict=True)]
    try:
        return call(*args, **kwargs)
    finally:
        for registry, handle, hook in zip(registries, handles, hooks, strict=True):
            registry[handle.id] = hook


class Forward:
    def __init__(
        self, context: Context, taps: Taps, batches: Batches, losses: Losses, steps: Steps, extras: Extras
    ) -> None:
        self._context, self._taps, self._batches = context, taps, batches
        self._losses, self._steps, self._extras = losses, steps, extras
        self._stacks: dict[int, list[_Call]] = {}
        self._seen: _Seen | None = None
        self._latest: Pass | None = None
        self._raised: tuple[int, str] | None = None

    def install(self) -> list[Undo]:
        guard = self._context.guard
        keywords = {"always_call": True}
        if "with_kwargs" in inspect.signature(register_module_forward_hook).parameters:
            keywords["with_kwargs"] = True
        else:
            guard.unseen("keyword inputs", "this PyTorch does not show keyword arguments to global hooks")
        handle = register_module_forward_hook(guard(self._after_call), **keywords)
        # Its handle forgets this entry, which would count as a global hook for ever after.
        with_keywords = _torch.find("torch.nn.modules.module", "_global_forward_hooks_with_kwargs") or {}
        handles = [register_module_forward_pre_hook(guard(self._before_call)), handle]
        undo: list[Undo] = [
            *(handle.remove for handle in handles),
            wrap(torch.export, "export", functools.partial(_without_hooks, handles)),
            lambda: with_keywords.pop(handle.id, None),
            self._taps.release,
            _silence_hook_warning(),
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
            if isinstance(given["p"], float) and given["p"] > 0:
                training = bool(given["training"])
                self._context.guard.run(
                    call.pass_.note_mode, call.layer.name, training, call.module.training > training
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
        if layer is None:
            return
        inputs = tensors_in(args)
        is_recomputed, begins = _torch.is_in_backward(), False
        if caller is not None:
            pass_ = caller.pass_
        elif is_recomputed:
            if (repeated := self._context.core.current_pass(True) or self._latest) is None:
                return
            pass_ = repeated
        else:
            pass_, begins = self._enter(module, layer, inputs)
        if begins and inputs:
            self._batches.begin_pass(pass_, inputs)

        stands_in = (
            caller is not None
            and caller.number is not None
            and caller.layer.name == layer.name
            and is_compiled(caller.module)
        )
        is_recorded = layer.is_selected and pass_.is_detailed and not stands_in
        number = pass_.count_call(layer.name, is_recomputed) if is_recorded else None
        call = _Call(module, layer, pass_, number, len(inputs), is_recomputed, begins and not inputs)
        stack.append(call)
        if caller is not None:
            caller.has_inner_calls = True
        if layer.has_modes and not is_recomputed:
            pass_.note_mode(
                layer.name, module.training, caller is not None and caller.module.training != module.training
            )
        if is_recorded:
            # Now, since an in-place layer overwrites its input.
            self._record(call, inputs, is_output=False)

    def _enter(self, module: Module, layer: Layer, inputs: list[Tensor]) -> tuple[Pass, bool]:
        differentiable = torch.is_grad_enabled()
        self._steps.before_pass(differentiable)
        chained = any(tensor.grad_fn is not None for tensor in inputs)
        self._latest, begins = self._context.core.enter(layer.name, differentiable, module.training, chained)
        if begins and differentiable:
            self._extras.generators.sample(self._latest)
        return self._latest, begins

    def _after_call(self, module: Module, args: tuple[Any, ...], *rest: Any) -> None:
        # After an exception PyTorch leaves the keyword arguments out.
        kwargs, output = rest if len(rest) == 2 else ({}, rest[0])
        stack = self._stacks.get(threading.get_ident())
        if not stack or not any(call.module is module for call in reversed(stack)):
            if not stack:
                self._losses.after_foreign_call(module, args, output)
            return
        while (call := stack.pop()).module is not module:
            pass
        if output is None and (error := sys.exc_info()[1]) and (self._raised is None or self._raised[0] != id(error)):
            self._raised = (id(error), call.layer.name)

        keyword_inputs = tensors_in(kwargs) if kwargs else []
        if call.awaits_batch:
            self._batches.begin_pass(call.pass_, keyword_inputs, kwargs)
        if call.number is not None:
            self._record(call, keyword_inputs, is_output=False, first_index=call.inputs)
            self._record(call, tensors_in(output), is_output=True)
        elif not stack:
            for tensor in tensors_in(output):
                if tensor.requires_grad:
                    self._taps.attach(tensor, call.pass_)
        if not call.is_recomputed and not (stack and isinstance(output, Tensor)):
            self._losses.after_call(call.pass_, output, is_outermost=not stack)
        if not call.has_inner_calls and not call.is_recomputed and is_compiled(module):
            self._after_compiled(call)
        if not stack:
            # Between outermost calls, the program may change a tensor behind autograd's back.
            self._seen = None
        probe = self._extras.probe
        if (
            probe.is_due
            and output is not None
            and not call.is_recomputed
            and all(wrapped_by(outer.module) is not None for outer in stack)
        ):
            probe.after_call(unwrapped(module), call.layer.name, (args, kwargs), self._batches.batch_size)

    def _after_compiled(self, call: _Call) -> None:
        self._context.guard.unseen("activations", COMPILED)
        for outer in call.module.modules():
            for inner in outer.children():
                if (layer := self._context.models.layers.get(id(inner))) is not None and layer.has_modes:
                    call.pass_.note_mode(layer.name, inner.training, outer.training != inner.training)

    def _record(self, call: _Call, tensors: list[Tensor], is_output: bool, first_index: int = 0) -> None:
        pass_, pass_id = call.pass_, call.pass_.id
        for index, tensor in enumerate(tensors, first_index):
            seen, version = self._seen, _torch.version(tensor)
            is_same = (
                seen is not None and seen.tensor() is tensor and (seen.version, seen.pass_id) == (version, pass_id)
            )
            if seen is None or not is_same or tensor.is_inference():
                self._seen = seen = _Seen(weakref.ref(tensor), version, pass_id)
            site = pass_.site(is_output, call.layer.name, call.number or 0, index)
            if not call.is_recomputed:
                seen.reading = seen.reading or self._context.meter.tensor(tensor)
                if seen.reading:
                    self._context.core.activation(site, seen.reading)
                    if not is_output and call.layer.unit_axis is not None and tensor.requires_grad:
                        self._record_units(site, tensor, seen.reading, call.layer.unit_axis)
            if tensor.requires_grad and torch.is_grad_enabled():
                seen.tap = seen.tap or self._taps.attach(tensor, pass_)
                seen.tap.sites.append(site)

    def _record_units(self, site: Site, tensor: Tensor, reading: Reading, axis: int) -> None:
        if not self._context.core.is_rectified(site, reading) or tensor.is_nested:
            return
        base = tensor._base
        if base is not None and (tensor.dim(), base.dim() > 3, base.numel()) == (2, True, tensor.numel()):
            tensor, axis = base, 1  # Flattened feature maps, whose units are their channels.
        if on := self._context.meter.units(tensor, axis % tensor.dim()):
            self._context.core.units(site, on, tensor.shape[axis])
