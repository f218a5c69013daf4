"""Registers hooks on all modules' calls and all optimizers' steps, and hides their side effects.

Hooks on the modules themselves would switch off fast paths, and break `deepcopy`, `torch.save` and
`torch.jit.script`. All recordings share one hook of each kind: PyTorch loops over its tables of hooks as
they are, and would raise in one thread if a recording began or ended in another.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from traintape import _torch
from traintape._runtime.patches import Undo, lock, wrap

Hook = Callable[..., Any]
Arguments = tuple[tuple[Any, ...], dict[str, Any]]

_WARNING = r"Using `torch\.compile\(module\)` when there are global hooks"


class _SharedHooks:
    """A hook before and a hook after, which are registered for as long as anybody subscribes."""

    def __init__(self, register: Callable[[], list[Undo]], on_change: Undo = lambda: None) -> None:
        self.subscribers: tuple[tuple[Hook, Hook], ...] = ()
        self._register, self._on_change = register, on_change
        self._undo: list[Undo] = []

    def subscribe(self, before: Hook, after: Hook = lambda *_: None) -> Undo:
        pair = (before, after)
        with lock:
            self._on_change()
            if not self.subscribers:
                self._undo = self._register()
            self.subscribers += (pair,)

        def undo() -> None:
            with lock:
                self._on_change()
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
#: What `put_back` has to do.
_returns: list[Undo] = []


def take_out(*on_return: Undo) -> None:
    """Takes the hooks on calls out of PyTorch's tables until `put_back`, which also calls `on_return`."""
    with lock:
        put_back()
        for handle in _handles:
            registry: Any = handle.hooks_dict_ref()
            if handle.id in registry:
                _returns.append(functools.partial(registry.__setitem__, handle.id, registry.pop(handle.id)))
        _returns.extend(on_return)


def put_back() -> None:
    with lock:
        while _returns:
            _returns.pop()()


def _without_hooks(call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    try:
        take_out()
        return call(*args, **kwargs)
    finally:
        put_back()


def serve_one_recording() -> bool:
    """Whether they are in place for a single recording, and there is no other global hook on calls."""
    return len(calls.subscribers) == 1 and all(len(handle.hooks_dict_ref() or ()) == 1 for handle in _handles)


def _register_for_calls() -> list[Undo]:
    keywords = {"always_call": True} | ({"with_kwargs": True} if _torch.HOOKS_SHOW_KEYWORDS else {})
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


calls, steps = _SharedHooks(_register_for_calls, put_back), _SharedHooks(_register_for_steps)
