"""The Python state that a model's code can reach: its attributes, lists that hooks append
to, counters, generators. Running the model once more would otherwise leave its marks there."""

import contextlib
import functools
import random
import sys
import sysconfig
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.nn import Module

# Bounds the walk where the model's code can reach a data set.
_MOST_OBJECTS = 100_000
_LARGEST_CONTAINER = 10_000
_DEEPEST = 8
_LIBRARY_FOLDERS = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))

Restore = Callable[[], object]


@functools.cache
def _is_the_programs(module_name: str | None) -> bool:
    """A library's objects lead to trainers and queues, which other threads may be changing."""
    if module_name in sys.builtin_module_names or str(module_name).partition(".")[0] == "traintape":
        return False
    return not str(getattr(sys.modules.get(module_name or ""), "__file__", "")).startswith(_LIBRARY_FOLDERS)


def _generator(value: Any) -> Restore | None:
    if isinstance(value, torch.Generator):
        return functools.partial(value.set_state, value.get_state())
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return functools.partial(value.setstate, value.getstate())
    if type(value).__module__.startswith("numpy.random"):
        if hasattr(value, "get_state"):
            return functools.partial(value.set_state, value.get_state())
        if hasattr(value, "bit_generator"):
            return functools.partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    return None


def _contents(container: Any) -> tuple[Restore, list[Any]]:
    def flat() -> list[Any]:
        return [part for item in container.items() for part in item] if isinstance(container, dict) else [*container]

    items, before = list(container.items() if isinstance(container, dict) else container), flat()

    def restore() -> None:
        if list(map(id, flat())) != list(map(id, before)):
            container.clear()
            if isinstance(container, dict):
                for key, item in items:
                    container[key] = item
            else:
                (container.update if isinstance(container, set) else container.extend)(items)

    return restore, before


def _bindings(function: types.FunctionType) -> Iterator[tuple[Restore, Any]]:
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # An empty cell.
            yield functools.partial(setattr, cell, "cell_contents", cell.cell_contents), cell.cell_contents
    for name in function.__code__.co_names:
        if name in function.__globals__:
            value = function.__globals__[name]
            yield functools.partial(function.__globals__.__setitem__, name, value), value


def _look_into(value: Any, restores: list[Restore]) -> Iterable[Any]:
    """Notes how to put an object back, and returns those that it leads to."""
    kind = type(value)
    if (restore := _generator(value)) is not None:
        restores.append(restore)
    elif (
        issubclass(kind, list | dict | set | deque)
        and not issubclass(kind, Module)
        and kind.__module__ in ("builtins", "collections")
    ):
        if len(value) <= _LARGEST_CONTAINER:
            restore, items = _contents(value)
            restores.append(restore)
            return items
    elif kind is tuple:
        return tuple(value[:_LARGEST_CONTAINER])
    elif kind is types.MethodType:
        return value.__self__, value.__func__
    elif kind is functools.partial:
        return value.func, value.args, value.keywords
    elif kind is types.FunctionType and _is_the_programs(value.__module__):
        bindings = list(_bindings(value))
        restores += [restore for restore, _ in bindings]
        return [bound for _, bound in bindings]
    elif issubclass(kind, type) and _is_the_programs(value.__module__):
        return [*vars(value).values(), *value.__bases__]
    elif kind is types.SimpleNamespace or issubclass(kind, Module) or _is_the_programs(kind.__module__):
        return getattr(value, "__dict__", None), kind
    return ()


@contextlib.contextmanager
def kept(modules: Iterable[Module]) -> Iterator[None]:
    restores: list[Restore] = []
    seen: dict[int, Any] = {}
    waiting: deque[tuple[Any, int]] = deque((module, 0) for module in modules)
    while waiting:
        value, depth = waiting.popleft()
        # The modules' own attributes, parameters and hooks are always kept.
        is_in_reach = depth <= 2 or (depth <= _DEEPEST and len(seen) < _MOST_OBJECTS)
        if id(value) not in seen and is_in_reach and not issubclass(type(value), str | int | float | torch.Tensor):
            seen[id(value)] = value
            waiting += ((reached, depth + 1) for reached in _look_into(value, restores))
    try:
        yield
    finally:
        for restore in restores:
            restore()
