"""Registers hooks on all modules' calls, and hides their side effects.

Hooks on the modules themselves would switch off fast paths, and break `deepcopy`, `torch.save` and
`torch.jit.script`.
"""

import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.utils.hooks import RemovableHandle

from traintape import _torch
from traintape._guard import Guard
from traintape._patches import Undo, wrap

_WARNING = r"Using `torch\.compile\(module\)` when there are global hooks"


def _silence_warning() -> Undo:
    before = warnings.filters[:]
    warnings.filterwarnings("ignore", _WARNING, UserWarning)
    added = [entry for entry in warnings.filters if entry not in before]
    filters: Any = warnings.filters

    def undo() -> None:
        filters[:] = [entry for entry in filters if entry not in added]

    return undo


def _without(handles: list[RemovableHandle], call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A strict export fails while there is any global hook."""
    registries: list[Any] = [handle.hooks_dict_ref() for handle in handles]
    hooks = [registry.pop(handle.id) for registry, handle in zip(registries, handles, strict=True)]
    try:
        return call(*args, **kwargs)
    finally:
        for registry, handle, hook in zip(registries, handles, hooks, strict=True):
            registry[handle.id] = hook


def register(guard: Guard, before: Callable[..., None], after: Callable[..., None]) -> list[Undo]:
    keywords = {"always_call": True}
    if "with_kwargs" in inspect.signature(register_module_forward_hook).parameters:
        keywords["with_kwargs"] = True
    else:
        guard.unseen("keyword inputs", "this PyTorch does not show keyword arguments to global hooks")
    handles = [register_module_forward_pre_hook(before), register_module_forward_hook(after, **keywords)]
    # The handle forgets this entry, which would count as a global hook for ever after.
    with_keywords = _torch.find("torch.nn.modules.module", "_global_forward_hooks_with_kwargs") or {}
    return [
        *(handle.remove for handle in handles),
        lambda: with_keywords.pop(handles[1].id, None),
        wrap(torch.export, "export", functools.partial(_without, handles)),
        _silence_warning(),
    ]
