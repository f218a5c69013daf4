"""Registers hooks on all modules' calls and all optimizers' steps, and hides their side effects.

Hooks on the modules themselves would switch off fast paths, and break `deepcopy`, `torch.save` and
`torch.jit.script`. All recordings share one hook of each kind: PyTorch loops over its tables of hooks as
they are, and would raise in one thread if a recording began or ended in another.
"""

import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import Module
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from traintape import _torch
from traintape._runtime.patches import Undo, lock, wrap

Hook = Callable[..., Any]
Arguments = tuple[tuple[Any, ...], dict[str, Any]]

SHOWS_KEYWORDS = "with_kwargs" in inspect.signature(register_module_forward_hook).parameters
_WARNING = r"Using `torch\.compile\(module\)` when there are global hooks"


class _SharedHooks:
    """A hook before and a hook after, which are registered for as long as anybody subscribes."""

    def __init__(self, register: Callable[[], list[Undo]]) -> None:
        self.subscribers: tuple[tuple[Hook, Hook], ...] = ()
        self._register = register
        self._undo: list[Undo] = []

    def subscribe(self, before: Hook, after: Hook = lambda *_: None) -> Undo:
        pair = (before, after)
        with lock:
            if not self.subscribers:
                self._undo = self._register()
            self.subscribers += (pair,)
            _put_back()

        def undo() -> None:
            with lock:
                self.subscribers = tuple(other for other in self.subscribers if other is not pair)
                while self._undo and not self.subscribers:
                    self._undo.pop()()

        return undo


def _before_call(*arguments: Any) -> None:
    if not (_torch.is_in_dynamo() or _torch.is_compiler_at_work()):
        for before, _ in calls.subscribers:
            before(*arguments)


def _after_call(*arguments: Any) -> None:
    if not (_torch.is_in_dynamo() or _torch.is_compiler_at_work()):
        for _, after in calls.subscribers:
            after(*arguments)


# So that they see a module whose `forward` is compiled, and any that runs between two graphs.
_torch.skip_frames(_before_call.__code__, and_callees=True)
_torch.skip_frames(_after_call.__code__, and_callees=True)


def _before_step(optimizer: Optimizer, *arguments: Any) -> Arguments | None:
    replaced: Arguments | None = None
    for before, _ in steps.subscribers:
        replaced = before(optimizer, *(replaced or arguments)) or replaced
    return replaced


def _after_step(optimizer: Optimizer, *_: Any) -> None:
    for _before, after in steps.subscribers:
        after(optimizer)


def _silence_warning() -> Undo:
    before = warnings.filters[:]
    warnings.filterwarnings("ignore", _WARNING, UserWarning)
    added = [entry for entry in warnings.filters if entry not in before]
    filters: Any = warnings.filters

    def undo() -> None:
        filters[:] = [entry for entry in filters if entry not in added]

    return undo


#: The handles of the hooks on calls, while they are registered.
_handles: list[RemovableHandle] = []
#: The hooks that have been taken out for a while.
taken_out: list[tuple[RemovableHandle, Hook]] = []


def _put_back() -> None:
    with lock:
        for handle, hook in taken_out:
            registry: Any = handle.hooks_dict_ref()
            registry[handle.id] = hook
        taken_out.clear()


def _without_hooks(call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    try:
        with lock:
            for handle in _handles:
                registry: Any = handle.hooks_dict_ref()
                if handle.id in registry:
                    taken_out.append((handle, registry.pop(handle.id)))
        return call(*args, **kwargs)
    finally:
        _put_back()


def has_one_subscriber() -> bool:
    """And no global hook but the recorder's, whose order would change if it were taken out."""
    return len(calls.subscribers) == 1 and all(len(handle.hooks_dict_ref() or ()) == 1 for handle in _handles)


def call_without_inner_hooks(call: Hook, module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Runs the hooks for this module as PyTorch would, and for no module that it calls."""
    _before_call(module, args)
    try:
        output = _without_hooks(call, module, *args, **kwargs)
    except BaseException:
        _after_call(module, args, None)
        raise
    _after_call(module, args, *((kwargs, output) if SHOWS_KEYWORDS else (output,)))
    return output


def _register_for_calls() -> list[Undo]:
    keywords = {"always_call": True} | ({"with_kwargs": True} if SHOWS_KEYWORDS else {})
    _handles[:] = [
        register_module_forward_pre_hook(_before_call),
        register_module_forward_hook(_after_call, **keywords),
    ]
    # The handle forgets this entry, which would count as a global hook for ever after.
    with_keywords = _torch.HOOKS_WITH_KEYWORDS or {}
    return [
        functools.partial(with_keywords.pop, _handles[1].id, None),
        *(handle.remove for handle in _handles),
        _handles.clear,
        taken_out.clear,
        # A strict export fails while there is any global hook.
        wrap(torch.export, "export", _without_hooks),
        _silence_warning(),
    ]


def _register_for_steps() -> list[Undo]:
    # Unlike other hooks these must also run under `torch.compile(optimizer.step)`.
    return [
        register_optimizer_step_pre_hook(_torch.uncompiled(_before_step)).remove,
        register_optimizer_step_post_hook(_torch.uncompiled(_after_step)).remove,
    ]


calls, steps = _SharedHooks(_register_for_calls), _SharedHooks(_register_for_steps)
