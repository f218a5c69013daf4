"""Wraps single functions of PyTorch, and undoes it.

A wrapper is called as `wrapper(original, *args, **kwargs)`. Several recordings may wrap the same
function, and may end in any order.
"""

import functools
import inspect
import os
import threading
import types
from collections.abc import Callable, Mapping
from typing import Any

from traintape import _torch
from traintape._runtime.imports import ImportWatch

Wrapper = Callable[..., Any]
Undo = Callable[[], object]

#: Held while anything that all recordings share is put in or taken out.
lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)

_patches: dict[tuple[int, str | None], "_Patch"] = {}


def wrap(owner: Any, name: str, wrapper: Wrapper) -> Undo:
    target = getattr(owner, name)
    if inspect.ismodule(owner) and isinstance(target, types.FunctionType) and not target.__closure__:
        return wrap_function(target, wrapper)
    return _add(owner, name, wrapper)


def wrap_undecorated(owner: Any, name: str, wrapper: Wrapper) -> Undo:
    """Wraps the function beneath any decorators, which all of its other names lead to as well."""
    inner = inspect.unwrap(getattr(owner, name), stop=lambda own: (id(own), None) in _patches)
    is_plain = isinstance(inner, types.FunctionType) and not inner.__closure__
    return wrap_function(inner, wrapper) if is_plain else wrap(owner, name, wrapper)


def wrap_function(function: types.FunctionType, wrapper: Wrapper) -> Undo:
    """Wraps a function wherever it is held. It must have no closure."""
    return _add(function, None, wrapper)


def wrap_in_compiler(owner: Any, name: str, wrapper: Wrapper) -> Undo:
    """Wraps a function of the compiler's own. Any other wrapper is passed by while the compiler runs."""
    return _add(owner, name, wrapper, is_in_compiler=True)


def wrap_once_imported(
    package: str, wrappers: Mapping[str, Wrapper], on_import: Callable[[], object] = lambda: None
) -> list[Undo]:
    """Wraps those of a package's methods that its installed version has. Each is named as "module:Class.method"."""
    undo: list[Undo] = []
    wrappers = {f"{package}.{path}": wrapper for path, wrapper in wrappers.items()}

    def imported(module: types.ModuleType) -> None:
        on_import()
        for path, wrapper in wrappers.items():
            home, _, method = path.partition(":")
            class_name, _, name = method.partition(".")
            if home == module.__name__ and hasattr(owner := getattr(module, class_name, None), name):
                undo.append(wrap(owner, name, wrapper))

    def unwrap() -> None:
        while undo:
            undo.pop()()

    return [unwrap, ImportWatch(list(dict.fromkeys(path.partition(":")[0] for path in wrappers)), imported).stop]


def _add(owner: Any, name: str | None, wrapper: Wrapper, is_in_compiler: bool = False) -> Undo:
    key, entry = (id(owner), name), [wrapper]
    with lock:
        if key not in _patches:
            _patches[key] = _Patch(owner, name, is_in_compiler)
        patch = _patches[key]
        patch.set_entries([*patch.entries, entry])

    def undo() -> None:
        with lock:
            patch.set_entries([other for other in patch.entries if other is not entry])
            if not patch.entries:
                _patches.pop(key).undo()

    return undo


def _trampoline(*args: Any, _traintape_call: Any = None, **kwargs: Any) -> Any:
    return _traintape_call(*args, **kwargs)


class _Patch:
    def __init__(self, owner: Any, name: str | None, is_in_compiler: bool) -> None:
        #: Each wrapper is in a list of its own, since two recordings may add the same wrapper.
        self.entries: list[list[Wrapper]] = []
        self._original = original = copy_of(owner) if name is None else getattr(owner, name)
        self._wrapped: Wrapper = original

        def call(*args: Any, **kwargs: Any) -> Any:
            if _torch.is_compiling() and not is_in_compiler:
                return original(*args, **kwargs)
            # Between two graphs of a compiled function, the compiler gets the original and none of the wrappers.
            callback = _torch.set_frame_callback(None)
            try:
                if callback is None:
                    return self._wrapped(*args, **kwargs)
                return self._around(functools.partial(_with_callback, callback, original))(*args, **kwargs)
            finally:
                _torch.set_frame_callback(callback)

        _torch.skip_frames(call.__code__)
        self.undo = _swap_code(owner, original, call) if name is None else _swap_attribute(owner, name, original, call)

    def set_entries(self, entries: list[list[Wrapper]]) -> None:
        self.entries = entries
        self._wrapped = self._around(self._original)

    def _around(self, function: Wrapper) -> Wrapper:
        for [wrapper] in self.entries:
            function = functools.partial(wrapper, function)
        return function


def _with_callback(callback: Any, function: Wrapper, /, *args: Any, **kwargs: Any) -> Any:
    before = _torch.set_frame_callback(callback)
    try:
        return function(*args, **kwargs)
    finally:
        _torch.set_frame_callback(before)


def copy_of(function: types.FunctionType) -> types.FunctionType:
    copy = types.FunctionType(function.__code__, function.__globals__, function.__name__, function.__defaults__)
    copy.__kwdefaults__, copy.__annotations__ = function.__kwdefaults__, function.__annotations__
    copy.__dict__.update(function.__dict__)
    return copy


def _swap_code(target: types.FunctionType, original: types.FunctionType, call: Wrapper) -> Undo:
    """Keeps the function's identity, so that `from torch.nn.functional import cross_entropy` is
    seen too, and a model that has stored the function can still be pickled."""
    code, defaults = _trampoline.__code__.replace(co_name=target.__name__), {"_traintape_call": call}
    _torch.skip_frames(code)
    target.__dict__.update(__wrapped__=original, __prepare_scriptable__=lambda: original)
    # In one statement without a call, so that no other thread finds the code without its defaults.
    target.__code__, target.__defaults__, target.__kwdefaults__ = code, None, defaults

    def undo() -> None:
        before = original.__code__, original.__defaults__, original.__kwdefaults__
        target.__code__, target.__defaults__, target.__kwdefaults__ = before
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


class CallsByThread:
    """Knows the object whose method each thread is in, if that method is wrapped with `noting`."""

    def __init__(self) -> None:
        self._owners: dict[int, Any] = {}

    def current(self) -> Any:
        return self._owners.get(threading.get_ident())

    def noting(self, method: Callable[..., Any], owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        thread = threading.get_ident()
        outer, self._owners[thread] = self._owners.get(thread), owner
        try:
            return method(owner, *args, **kwargs)
        finally:
            if outer is None:
                del self._owners[thread]
            else:
                self._owners[thread] = outer
