"""Looks at the program's objects without running any of their code, and without keeping them alive.

Attribute access, `isinstance`, `len`, `hash` and truth may each run a method of the user's, which
may draw a random number or load a file.
"""

import operator
import sys
import types
import weakref
from collections.abc import Iterator
from typing import Any, Generic, TypeGuard, TypeVar

import torch
from torch import Tensor
from torch.nn import Module

from traintape import _native

V = TypeVar("V")
_SCRIPTED = getattr(torch.jit, "ScriptModule", ())
attributes, is_tensor = _native.attributes, _native.is_tensor
requires_grad = operator.attrgetter("requires_grad")


def is_scalar(value: Any) -> TypeGuard[Tensor]:
    """Whether it is a tensor with one floating-point element, as a loss is."""
    return (
        is_tensor(value)
        and value.is_floating_point()
        and value.dim() <= 1
        and not value.is_nested
        and value.numel() == 1
    )


def stored(owner: object, name: str, default: Any = None) -> Any:
    """An attribute that lies in the object itself, and not one that is computed."""
    own = attributes(owner)
    if name in own:
        return own[name]
    if issubclass(type(owner), _SCRIPTED):
        return getattr(owner, name, default)  # TorchScript keeps them in C++.
    slot = getattr(type(owner), name, None)
    try:
        return slot.__get__(owner) if type(slot) is types.MemberDescriptorType else default
    except AttributeError:
        return default


def as_number(value: Any) -> Tensor | float | None:
    """A tensor, or a number of Python's or NumPy's; None for all else."""
    kind = type(value)
    if issubclass(kind, float):
        return float.__float__(value)
    if issubclass(kind, int):
        return int.__float__(value)
    if issubclass(kind, Tensor):
        tensor: Tensor = value
        return tensor
    numpy = sys.modules.get("numpy")
    is_numpy = numpy is not None and kind.__module__ == "numpy" and issubclass(kind, (numpy.generic, numpy.ndarray))
    return float(value.item()) if is_numpy and value.size == 1 and value.dtype.kind in "biuf" else None


def is_training(module: Module) -> bool:
    return bool(stored(module, "training", True))


def members(module: Module, table: str) -> list[tuple[str, Any]]:
    """A module's `_modules`, `_parameters` or `_buffers`, in a list, since another thread may change them."""
    return [item for item in list(stored(module, table, {}).items()) if item[1] is not None]


def modules_in(root: Module) -> Iterator[Module]:
    seen, waiting = set(), [root]
    while waiting:
        module = waiting.pop()
        if id(module) not in seen:
            seen.add(id(module))
            yield module
            waiting += [child for _, child in reversed(members(module, "_modules"))]


def parameters_in(root: Module) -> list[Tensor]:
    found = {id(tensor): tensor for module in modules_in(root) for _, tensor in members(module, "_parameters")}
    return list(found.values())


class TensorIdentity:
    """Recognises a tensor without a reference to it: even a weak one makes `swap_tensors` fail.

    It holds the tensor's `__dict__`, which no other can have. If that would keep something alive, it goes by
    the tensor's address and storage.
    """

    __slots__ = ("_address", "_attributes", "_storage")

    def __init__(self, tensor: Tensor) -> None:
        own = attributes(tensor)
        self._address, self._attributes = id(tensor), None if own else own
        self._storage = weakref.ref(tensor.untyped_storage()) if own and tensor.layout == torch.strided else None

    def is_of(self, tensor: Tensor) -> bool:
        if id(tensor) != self._address:
            return False
        if self._storage is None:
            return self._attributes is attributes(tensor)
        return tensor.layout == torch.strided and self._storage() is tensor.untyped_storage()


class WeakIdentityMap(Generic[V]):
    """A `WeakKeyDictionary` that neither hashes nor compares its keys."""

    def __init__(self) -> None:
        #: By each key's id. It is changed in place and never replaced, since native code holds on to it.
        self.entries: dict[int, tuple[weakref.ref[Any], V]] = {}

    def get(self, key: object) -> V | None:
        entry = self.entries.get(id(key))
        return None if entry is None else entry[1]

    def __setitem__(self, key: object, value: V) -> None:
        """Raises `TypeError` for a key that cannot be held weakly, such as a list."""
        address, entries = id(key), self.entries
        entries[address] = (weakref.ref(key, lambda _: entries.pop(address, None)), value)

    def values(self) -> list[V]:
        return [value for _, value in self.entries.copy().values()]

    def clear(self) -> None:
        self.entries.clear()
