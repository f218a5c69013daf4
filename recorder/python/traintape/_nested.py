"""Finds the tensors in nested arguments, outputs and batches."""

import copy
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

# Deeper than any real batch; it ends the walk of a container that holds itself.
_DEEPEST = 8


def tensors_in(value: Any) -> list[Tensor]:
    """The tensors in tuples, lists, mappings and dataclasses, depth first."""
    if isinstance(value, Tensor):
        return [value]
    found: list[Tensor] = []
    _collect(value, found, _DEEPEST)
    return found


def children(value: Any) -> list[tuple[Any, Any]]:
    """A container's keys and items; nothing for anything else."""
    if isinstance(value, tuple | list):
        return list(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    if isinstance(value, Mapping):
        return list(value.items())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    return []


def _collect(value: Any, found: list[Tensor], depth: int) -> None:
    for item in value if isinstance(value, tuple | list) else [item for _, item in children(value)]:
        if isinstance(item, Tensor):
            found.append(item)
        elif depth and item is not None and not isinstance(item, int | float | str):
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
