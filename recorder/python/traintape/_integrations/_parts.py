"""Parameters that a library keeps in flat buffers, of which each rank holds a stretch."""

from __future__ import annotations

import math
import operator
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from traintape import _torch
from traintape._capture.models import NamedTensors
from traintape._capture.parameter_source import ParameterSource
from traintape._inspect.naming import join
from traintape._inspect.objects import WeakIdentityMap, modules_in
from traintape._integrations import DistributedTensor, Integration, register
from traintape._runtime.guard import warn

if TYPE_CHECKING:
    from traintape._runtime.context import Context

#: Finds a tensor of the library's anew at each call. A view that was kept would keep its memory from being freed.
Finder = Callable[[], Tensor | None]


def unknown() -> Tensor:
    """A tensor without values. As a gradient it gets no row, whereas None says that there is no gradient."""
    with _torch.unobserved():
        tensor = torch.empty(1, device="cpu")
        tensor.untyped_storage().resize_(0)
    return tensor


@dataclass(frozen=True, slots=True)
class Stretch:
    """The elements of one parameter that this rank holds."""

    whole_shape: tuple[int, ...]
    #: None if the rank holds the whole parameter.
    shard: int | None
    #: Where they begin in the rank's buffer, and how many they are.
    start: int
    count: int

    def cut(self, buffer: Tensor, start: int | None = None) -> Tensor:
        """A view of them in a buffer, or at another `start` in a tensor that is laid out differently."""
        start = 0 if not self.count else self.start if start is None else start
        if start + self.count > buffer.numel() or not buffer.is_contiguous():
            return unknown()
        with _torch.unobserved():
            elements = buffer.data.view(-1)[start : start + self.count]
            return elements.view(self.whole_shape) if self.shard is None else elements

    @classmethod
    def within(cls, whole_shape: Iterable[int], shard: int | None, offset: int, size: int) -> Stretch:
        """Of a parameter that begins at `offset` from the start of a buffer of this `size`, perhaps outside it."""
        shape = tuple(whole_shape)
        start, end = (min(max(position, 0), size) for position in (offset, offset + math.prod(shape)))
        return cls(shape, shard, start, end - start)


class Part(Tensor):
    """Stands for a rank's part of a parameter. It holds no memory, and is measured as distributed tensors are."""

    stretch: Stretch
    find_buffer: Finder
    find_gradient: Finder

    @classmethod
    def of(cls, stretch: Stretch, find_buffer: Finder, find_gradient: Finder) -> Part:
        with _torch.unobserved(), torch.inference_mode(False):
            part = torch.empty(0, device="cpu").as_subclass(cls)
        part.stretch, part.find_buffer, part.find_gradient = stretch, find_buffer, find_gradient
        return part

    def local(self) -> Tensor:
        buffer = self.find_buffer()
        return unknown() if buffer is None else self.stretch.cut(buffer)


@dataclass(slots=True)
class Placement:
    """Where a part belongs."""

    part: Part
    #: The id of the module that the parameter belongs to, and its name there.
    owner: int
    name: str
    #: The id of the tensor that stands for it in that module or in an optimizer, and whether that is trainable.
    stand_in: int
    requires_grad: bool


class PartSource(ParameterSource):
    """Gives parts in place of the tensors that a library manages. All other parameters are read as usual."""

    has_own_optimizer = True
    library: ClassVar[str]

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        #: Each wrapper's parts, by a key of the subclass's choice. They go when the wrapper does.
        self._wrappers: WeakIdentityMap[tuple[weakref.ref[Module], dict[object, Part]]] = WeakIdentityMap()
        self.placements: list[Placement] = []
        self._is_hidden = False

    def place(self, wrapper: Any, parts: dict[object, Part]) -> Iterable[Placement]:
        """The wrapper's parameters. `parts` keeps each `Part` from one call to the next.

        It raises `AttributeError` or `LookupError` for a version or a setting of the library that it does not know.
        """
        raise NotImplementedError

    def note_wrapper(self, wrapper: Module) -> None:
        if self._wrappers.get(wrapper) is None:
            self._wrappers[wrapper] = (weakref.ref(wrapper), {})
            self.context.parameters.forget()

    def outline(self, optimizers: list[Optimizer | None]) -> tuple[int, list[Tensor]] | None:
        if (outline := super().outline(optimizers)) is None:
            return None
        parts: list[Tensor] = [part for _, known in self._wrappers.values() for part in known.values()]
        return hash((outline[0], len(parts))), outline[1] + parts

    def scan(self) -> NamedTensors:
        models = self.context.models
        found = models.scan()
        self._place_all()
        if self._is_hidden:
            return NamedTensors({}, {}, {})
        managed = {placement.stand_in for placement in self.placements}
        by_owner: dict[int, dict[str, Tensor]] = defaultdict(dict)
        for name, tensor in found.parameters.items():
            if id(tensor) not in managed and tensor.is_leaf:
                by_owner[found.owners[name]][name] = tensor
        for own in self.placements:
            if layer := models.layers.get(own.owner):
                own.part.requires_grad = own.requires_grad
                by_owner[own.owner][join(layer.name, own.name)] = own.part
                found.owners[join(layer.name, own.name)] = own.owner
        in_order = (by_owner.pop(id(module), {}) for root in models.roots() for module in modules_in(root))
        found.parameters = {name: tensor for own in in_order for name, tensor in own.items()}
        return found

    def _place_all(self) -> None:
        wrappers = [(wrapper, parts) for link, parts in self._wrappers.values() if (wrapper := link()) is not None]
        try:
            self.placements = [own for wrapper, parts in wrappers for own in self.place(wrapper, parts)]
        except (AttributeError, LookupError):
            self.placements, self._is_hidden, self.shows_backward_gradients = [], True, False
            reason = (
                f"this version or setting of {self.library} keeps parameters where they cannot be read, "
                "so their weights, gradients and weight updates are not recorded"
            )
            if self.context.guard.unseen("parameters", reason):
                warn(f"{reason}. Activations and their gradients, losses, learning rates and batches are recorded.")

    def groups(self, optimizer: Optimizer) -> list[list[Tensor]]:
        if self._is_hidden:
            return []
        parts: dict[int, list[Tensor]] = defaultdict(list)
        for placement in self.placements:
            parts[placement.stand_in].append(placement.part)
        groups = super().groups(optimizer)
        return [[own for tensor in group for own in parts.get(id(tensor), [tensor])] for group in groups]

    def gradients(self, parameters: list[Tensor]) -> list[Tensor | None]:
        return [own.find_gradient() if type(own) is Part else own.grad for own in parameters]

    def is_stepped_by(self, optimizer: Optimizer) -> bool:
        """If the parameters are hidden, only its thread tells whose an optimizer is."""
        return super().is_stepped_by(optimizer) or (self._is_hidden and self.context.threads.has_current())


_PART = DistributedTensor(Part.local, operator.attrgetter("stretch.shard"), operator.attrgetter("stretch.whole_shape"))

register(Integration(distributed_tensors={f"{__name__}.Part": _PART}))
