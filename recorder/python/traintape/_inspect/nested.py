"""Finds the tensors in nested arguments, outputs and batches."""

import copy
import dataclasses
import gc
import inspect
import types
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from traintape._inspect.objects import attributes, is_tensor, stored

# Deeper than any real batch; it ends the walk of a container that holds itself.
_DEEPEST = 8
TARGET_KEYS = {"label", "labels", "target", "targets", "y", "start_positions", "end_positions"}


def tensors_in(value: Any) -> list[Tensor]:
    """The tensors in tuples, lists, mappings and dataclasses, depth first."""
    if is_tensor(value):
        return [value]
    found: list[Tensor] = []
    _collect(value, found, _DEEPEST)
    return found


def items_of(batch: Any) -> list[tuple[str | None, list[Tensor]]]:
    """A batch's entries that hold tensors, each with its name if it has one."""
    if is_tensor(batch):
        return [(None, [batch])]
    entries = children(batch)
    is_named = not entries or issubclass(type(batch), Mapping)
    entries = entries or _fields(batch)
    named = [(key if type(key) is str else "?" if is_named else None, item) for key, item in entries]
    return [(name, tensors) for name, item in named if (tensors := tensors_in(item))]


def _fields(batch: Any) -> list[tuple[Any, Any]]:
    """A batch of a class of its own has its tensors in attributes, or in a mapping there, as a graph's batch does."""
    own = list(attributes(batch).items())
    if any(is_tensor(item) for _, item in own):
        return own
    return next((children(item) for _, item in own if issubclass(type(item), Mapping) and tensors_in(item)), [])


def conventional_targets(names: list[str | None]) -> list[int]:
    """The positions of a batch's targets: in a mapping they go by their keys, and in a sequence they come last."""
    if any(names):
        targets = [at for at, name in enumerate(names) if name and name.lower() in TARGET_KEYS]
    else:
        targets = [len(names) - 1] if names else []
    return targets if len(targets) < len(names) else []


def children(value: Any) -> list[tuple[Any, Any]]:
    """A container's keys and items, as they are stored; nothing for anything else. None of its methods runs."""
    kind = type(value)
    if issubclass(kind, tuple):
        items, fields = list(tuple.__iter__(value)), getattr(kind, "_fields", None)
        return list(zip(fields, items, strict=True) if type(fields) is tuple else enumerate(items))
    if issubclass(kind, list):
        return list(enumerate(list.__iter__(value)))
    if issubclass(kind, dict):
        # An ordered one finds its items by hashing their keys.
        is_ordered = issubclass(kind, OrderedDict) and all(type(key) is str for key in dict.keys(value))
        return list(OrderedDict.items(value) if is_ordered else dict.items(value))
    if kind is types.MappingProxyType:
        return children(gc.get_referents(value)[0])
    if issubclass(kind, Mapping):
        return _entries(value)
    names = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    return [(name, item) for name in names if (item := stored(value, name)) is not None]


def _entries(mapping: Any) -> list[tuple[Any, Any]]:
    """A mapping that is no dict keeps its entries in one, as `UserDict` does, or else in its attributes."""
    slots = [
        name for base in type(mapping).__mro__ for name, slot in vars(base).items() if inspect.ismemberdescriptor(slot)
    ]
    own = [*attributes(mapping).items(), *((name, stored(mapping, name)) for name in slots)]
    inner = (children(item) for _, item in own if issubclass(type(item), dict))
    found = next((items for items in inner if any(issubclass(type(item), Tensor) for _, item in items)), None)
    return found or next((children(item) for name, item in own if name == "data" and type(item) is dict), own)


def _collect(value: Any, found: list[Tensor], depth: int) -> None:
    for item in value if type(value) in (tuple, list) else [item for _, item in children(value)]:
        if issubclass(type(item), Tensor):
            found.append(item)
        elif depth and item is not None and type(item) not in (int, float, str):
            _collect(item, found, depth - 1)


def replaced(value: Any, replace: Callable[[Tensor], Tensor], depth: int = _DEEPEST) -> Any:
    """A copy of the containers with other tensors, met in the order of `tensors_in`."""
    if isinstance(value, Tensor):
        return replace(value)
    if depth < 0 or not tensors_in(value):
        return value
    items = [(key, replaced(item, replace, depth - 1)) for key, item in children(value)]
    if isinstance(value, tuple | list):
        parts = [item for _, item in items]
        return type(value)(*parts) if hasattr(value, "_fields") else type(value)(parts)
    twin = copy.copy(value)
    for key, item in items:
        if isinstance(value, Mapping):
            twin[key] = item
        else:
            object.__setattr__(twin, key, item)
    return twin


def named_tensors(value: Any, name: str) -> list[tuple[str, Tensor]]:
    """The tensors of `tensors_in`, each with the way to it, as in `output['logits']`."""
    if isinstance(value, Tensor):
        return [(name, value)]
    items = [(key, item) for key, item in children(value) if tensors_in(item)]
    # A lone argument needs no position.
    is_lone = len(items) == 1 and isinstance(items[0][0], int)
    return [found for key, item in items for found in named_tensors(item, name if is_lone else f"{name}[{key!r}]")]
