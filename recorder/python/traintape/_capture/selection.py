"""Which parameters and buffers a step records, and under what names."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from torch import Tensor

from traintape import _native
from traintape._capture.optimizers import Known, Place
from traintape._measure.tensors import shard_of
from traintape._runtime.context import Context
from traintape._runtime.guard import warn

# An optimizer that has not stepped while others did this often may never; its tensors are then
# recorded with theirs, so that the trace shows them standing still.
_PATIENCE = 8
_SHARED = "several threads train in one recording, so gradients and weights are read only at their optimizer's step"


@dataclass(slots=True)
class Parameter:
    name: str
    #: Among the tensors of the outline.
    position: int
    #: The id of the module that holds it, or else of the optimizer.
    owner: int
    place: Place | None
    #: `requires_grad`, the optimizer, the group and the shard.
    held: tuple[bool, str | None, int | None, int | None]


@dataclass
class Listing:
    """What a step records. It is kept from step to step, and so holds no tensor."""

    parameters: list[Parameter]
    #: Each one's position among the tensors of the outline.
    buffers: dict[str, int] = field(default_factory=dict)
    #: Whether the trace has each parameter's initial value, and its snapshot fits.
    is_introduced: bool = False

    @functools.cached_property
    def names(self) -> list[str]:
        return [parameter.name for parameter in self.parameters]

    @functools.cached_property
    def positions(self) -> list[int]:
        return [parameter.position for parameter in self.parameters]

    @functools.cached_property
    def owners(self) -> set[int]:
        return {parameter.owner for parameter in self.parameters}

    @functools.cached_property
    def roster(self) -> _native.Roster:
        return _native.Roster([(parameter.name, parameter.held) for parameter in self.parameters])


@dataclass(slots=True)
class Selection:
    """A listing with its tensors."""

    listing: Listing
    tensors: list[Tensor]
    buffers: dict[str, Tensor] = field(default_factory=dict)

    @classmethod
    def of(cls, pairs: Iterable[tuple[Parameter, Tensor]]) -> "Selection":
        pairs = list(pairs)
        return cls(Listing([parameter for parameter, _ in pairs]), [tensor for _, tensor in pairs])

    def pairs(self) -> Iterable[tuple[Parameter, Tensor]]:
        return zip(self.listing.parameters, self.tensors, strict=True)


def _filled(listing: Listing, tensors: list[Tensor]) -> Selection:
    buffers = {name: tensors[position] for name, position in listing.buffers.items()}
    return Selection(listing, list(map(tensors.__getitem__, listing.positions)), buffers)


class Selections:
    """Keeps each listing for as long as the models and optimizers stay as they are."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._outline: tuple[object, ...] = ()
        self._kept: dict[object, Listing] = {}
        #: Called with the ids of all parameters, whenever they may have changed.
        self.on_scan: Callable[[set[int]], None] = lambda _: None

    def forget(self) -> None:
        self._outline = ()
        self._kept.clear()

    def are_shared(self) -> bool:
        """Whether another thread trains too. Then only an optimizer that steps vouches for its tensors."""
        are_shared = self._context.threads.has_other_trainer()
        if are_shared:
            self._context.guard.unseen("threads", _SHARED)
        return are_shared

    def _look(self, first: Known | None) -> tuple[Listing, list[Tensor]]:
        models, optimizers = self._context.models, self._context.optimizers
        everyone = optimizers.all()
        digest, tensors = _native.outline(models.roots(), [known.optimizer() for known in everyone]) or (None, [])
        if digest is None or (digest, *everyone) != self._outline or models.hidden_by is not None:
            self.forget()
            self._outline = (digest, *everyone)
        key = tuple(optimizers.by_claim(first))
        return self._kept.get(key) or self._kept.setdefault(key, self._scan(first, tensors)), tensors

    def everything(self) -> Selection:
        return Selection.of([]) if self.are_shared() else _filled(*self._look(None))

    def of_optimizer(self, known: Known, with_the_rest: bool) -> Selection:
        """An optimizer's own parameters, and perhaps all tensors that no other one accounts for."""
        (everything, tensors), optimizers = self._look(known), self._context.optimizers
        everyone, with_the_rest = optimizers.by_claim(known), with_the_rest and not self.are_shared()
        if with_the_rest and len(everyone) == 1:
            return _filled(everything, tensors)
        is_impatient = with_the_rest and optimizers.steps >= _PATIENCE
        owners = (*(other for other in everyone if other is known or (is_impatient and other.last_step is None)),)
        key = (*everyone, owners, with_the_rest)
        if (listing := self._kept.get(key)) is None:
            parameters = [
                own for own in everything.parameters if (own.place.known in owners if own.place else with_the_rest)
            ]
            listing = self._kept[key] = Listing(parameters, everything.buffers if with_the_rest else {})
        return _filled(listing, tensors)

    def _scan(self, first: Known | None, tensors: list[Tensor]) -> Listing:
        """Adds to `tensors` any that they lack, as they do without an outline."""
        models = self._context.models
        found = models.scan()
        if models.hidden_by is not None:
            self._say_hidden(models.hidden_by)
            return Listing([])
        positions = {id(tensor): position for position, tensor in enumerate(tensors)}

        def position_of(tensor: Tensor) -> int:
            if positions.setdefault(id(tensor), len(tensors)) == len(tensors):
                tensors.append(tensor)
            return positions[id(tensor)]

        def listed(name: str, tensor: Tensor, owner: int, place: Place | None) -> Parameter:
            optimizer, group = (place.known.name, place.group) if place else (None, None)
            held = (tensor.requires_grad, optimizer, group, shard_of(tensor))
            return Parameter(name, position_of(tensor), owner, place, held)

        places = self._context.optimizers.places(first)
        parameters = [
            listed(name, tensor, found.owners[name], places.pop(id(tensor), (None, None))[1])
            for name, tensor in found.parameters.items()
            if tensor.is_leaf
        ]
        for tensor, place in places.values():
            name = f"{place.known.name}.param_groups.{place.group}.{place.position}"
            parameters.append(listed(name, tensor, id(place.known.optimizer()), place))
        self.on_scan(set(positions))
        return Listing(
            [parameter for parameter in parameters if models.selects(parameter.name)],
            {name: position_of(buffer) for name, buffer in found.buffers.items() if models.selects(name)},
        )

    def _say_hidden(self, library: str) -> None:
        reason = f"{library} keeps parameters in flat copies, so their gradients, weights and updates are not observed"
        if self._context.guard.unseen("parameters", reason):
            warn(f"{reason}; activations and their gradients, losses, rates and batches are")
