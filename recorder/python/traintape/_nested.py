"""Finds the tensors in nested arguments, outputs and batches."""

import dataclasses
from collections.abc import Mapping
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
