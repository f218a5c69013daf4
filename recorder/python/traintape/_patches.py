"""Wraps single functions of PyTorch, and undoes it.

A wrapper is called as `wrapper(original, *args, **kwargs)`. Several recordings may wrap the same
function, and may end in any order.
"""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

from traintape import _torch

Wrapper = Callable[..., Any]
Undo = Callable[[], None]

_patches: dict[tuple[int, str], "_Patch"] = {}


def wrap(owner: Any, name: str, wrapper: Wrapper) -> Undo:
    key = (id(owner), name)
    if key not in _patches:
        _patches[key] = _Patch(owner, name)
    patch = _patches[key]
    patch.wrappers.append(wrapper)

    def undo() -> None:
        patch.wrappers.remove(wrapper)
        if not patch.wrappers:
            _patches.pop(key).undo()

    return undo


def _trampoline(*args: Any, _traintape_call: Any = None, **kwargs: Any) -> Any:
    return _traintape_call(*args, **kwargs)


class _Patch:
    def __init__(self, owner: Any, name: str) -> None:
        self.wrappers: list[Wrapper] = []
        target = getattr(owner, name)
        in_place = inspect.ismodule(owner) and isinstance(target, types.FunctionType) and not target.__closure__
        original = _copy(target) if in_place else target

        def call(*args: Any, **kwargs: Any) -> Any:
            if _torch.is_compiling():
                return original(*args, **kwargs)
            chain = original
            for wrapper in self.wrappers:
                chain = functools.partial(wrapper, chain)
            return chain(*args, **kwargs)

        self.undo = _swap_code(target, original, call) if in_place else _swap_attribute(owner, name, original, call)


def _copy(function: types.FunctionType) -> types.FunctionType:
    copy = types.FunctionType(function.__code__, function.__globals__, function.__name__, function.__defaults__)
    copy.__kwdefaults__, copy.__annotations__ = function.__kwdefaults__, function.__annotations__
    copy.__dict__.update(function.__dict__)
    return copy


def _swap_code(target: types.FunctionType, original: types.FunctionType, call: Wrapper) -> Undo:
    """Keeps the function's identity, so that `from torch.nn.functional import cross_entropy` is
    seen too, and a model that has stored the function can still be pickled."""
    target.__code__ = _trampoline.__code__.replace(co_name=target.__name__)
    target.__defaults__, target.__kwdefaults__ = None, {"_traintape_call": call}
    target.__dict__.update(__wrapped__=original, __prepare_scriptable__=lambda: original)

    def undo() -> None:
        target.__code__ = original.__code__
        target.__defaults__, target.__kwdefaults__ = original.__defaults__, original.__kwdefaults__
        target.__dict__ = dict(original.__dict__)

    return undo


def _swap_attribute(owner: Any, name: str, original: Any, call: Wrapper) -> Undo:
    was_own = name in vars(owner)
    setattr(owner, name, functools.update_wrapper(call, original))

    def undo() -> None:
        # Whoever has wrapped it since keeps their wrap; ours then merely passes calls on.
        if vars(owner).get(name) is not call:
            return
        if was_own:
            setattr(owner, name, original)
        else:
            delattr(owner, name)

    return undo
