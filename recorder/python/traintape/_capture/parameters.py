"""Which parameters and buffers a step records, and under what names."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from traintape import _native
from traintape._capture.optimizers import TrackedOptimizer
from traintape._capture.parameter_source import ParameterSource
from traintape._runtime.events import ModelsChanged, OwnerDied, ParametersScanned, WrapperFound

if TYPE_CHECKING:
    from traintape._runtime.context import Context

# An optimizer that has not stepped while others took this many steps may never step. Its tensors are then
# recorded with theirs, so that the trace shows that they do not change.
_STEPS_UNTIL_IDLE = 8
_SHARED_MODEL = "several threads train one model, so gradients and weights are read only when their optimizer steps"
_SEVERAL_TRAINERS = "several threads train, so buffers and the random generator are not recorded"
_optimizer_of = operator.methodcaller("optimizer")


@dataclass(slots=True)
class Place:
    """Where an optimizer holds a parameter."""

    optimizer: TrackedOptimizer
    group: int
    position: int


@dataclass(slots=True)
class Parameter:
    name: str
    #: Among the tensors of the source's outline.
    position: int
    #: The id of the module that holds it, or else of the optimizer.
    owner: int
    place: Place | None
    #: `requires_grad`, the optimizer's name, the group, the shard and the whole shape.
    state: tuple[bool, str | None, int | None, int | None, tuple[int, ...] | None]

    def is_held_by(self, optimizer: TrackedOptimizer) -> bool:
        return self.place is not None and self.place.optimizer is optimizer


@dataclass
class Listing:
    """What a step records. It is kept from step to step, and so holds no tensor."""

    parameters: list[Parameter]
    #: Each buffer's position among the tensors of the source's outline.
    buffers: dict[str, int] = field(default_factory=dict)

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
    def table(self) -> _native.ParameterTable:
        return _native.ParameterTable([(parameter.name, parameter.state) for parameter in self.parameters])

    def select_from(self, tensors: list[Tensor]) -> Selection:
        buffers = dict(zip(self.buffers, map(tensors.__getitem__, self.buffers.values()), strict=True))
        return Selection(self, list(map(tensors.__getitem__, self.positions)), buffers)


@dataclass(slots=True)
class Selection:
    """A listing with its tensors."""

    listing: Listing
    tensors: list[Tensor]
    buffers: dict[str, Tensor]

    @classmethod
    def of(cls, pairs: Iterable[tuple[Parameter, Tensor]]) -> Selection:
        pairs = list(pairs)
        return cls(Listing([parameter for parameter, _ in pairs]), [tensor for _, tensor in pairs], {})

    def pairs(self) -> Iterable[tuple[Parameter, Tensor]]:
        return zip(self.listing.parameters, self.tensors, strict=True)


class Parameters:
    """Selects from what the source gives, and keeps each listing while the models and optimizers stay as they are."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self.source = ParameterSource(context)
        #: Those that held a parameter at the last scan.
        self.devices: list[torch.device] = []
        self._outline: tuple[object, ...] = ()
        self._listings: dict[object, Listing] = {}
        #: The ids of each optimizer's tensors, and a listing whose positions refer to them.
        self._held: dict[TrackedOptimizer, tuple[list[int], Listing]] = {}
        #: Whether two optimizers hold one tensor.
        self.are_shared = False
        context.events.subscribers[WrapperFound].append(self._switch_source)
        for kind in (ModelsChanged, OwnerDied):
            context.events.subscribers[kind].append(lambda _: self.forget())

    def _switch_source(self, event: WrapperFound) -> None:
        if (kind := event.wrapper.parameter_source) is not None:
            if type(self.source) is not kind:
                self.source = kind(self._context)
                self.forget()
            self.source.note_wrapper(event.module)

    def forget(self) -> None:
        self._outline = ()
        self._listings.clear()
        self._held = {}

    def has_other_trainer(self) -> bool:
        """Whether another thread trains too. It may free the gradients of its own models at any moment."""
        if self._context.threads.has_other_trainer():
            self._context.guard.unseen("generator", _SEVERAL_TRAINERS)
            if self._context.trainers.local.trainer.is_shared:
                self._context.guard.unseen("threads", _SHARED_MODEL)
            return True
        return False

    def everything(self) -> Selection:
        if self.has_other_trainer():
            return Selection.of([])
        listing, tensors = self._look(self._context.optimizers.by_precedence(None))
        return listing.select_from(tensors)

    def of_optimizer(self, stepping: TrackedOptimizer, with_the_rest: bool) -> Selection:
        """An optimizer's own parameters, and perhaps also all tensors that no other optimizer accounts for."""
        if not with_the_rest and (selection := self._still_held_by(stepping)) is not None:
            return selection
        optimizers = self._context.optimizers.by_precedence(stepping)
        everything, tensors = self._look(optimizers)
        if with_the_rest and self.has_other_trainer():
            return self._of_this_trainer(stepping, everything, tensors)
        if with_the_rest and len(optimizers) == 1:
            return everything.select_from(tensors)
        with_idle = with_the_rest and self._context.optimizers.steps >= _STEPS_UNTIL_IDLE
        owners = (*(other for other in optimizers if other is stepping or (with_idle and other.last_step is None)),)
        key = (self._key(optimizers), owners, with_the_rest)
        if (listing := self._listings.get(key)) is None:
            parameters = [
                own for own in everything.parameters if (own.place.optimizer in owners if own.place else with_the_rest)
            ]
            listing = self._listings[key] = Listing(parameters, everything.buffers if with_the_rest else {})
        return listing.select_from(tensors)

    def _of_this_trainer(self, stepping: TrackedOptimizer, everything: Listing, tensors: list[Tensor]) -> Selection:
        """An optimizer's parameters, and those of no optimizer that no other thread can touch."""
        trainer = self._context.trainers.local.trainer
        if (listing := self._listings.get(key := (stepping, trainer.number, trainer.is_shared))) is None:
            safe = set() if trainer.is_shared else self._context.trainers.own_parameter_ids()
            parameters = [
                own
                for own in everything.parameters
                if (own.is_held_by(stepping) if own.place else id(tensors[own.position]) in safe)
            ]
            listing = self._listings[key] = Listing(parameters)
        return listing.select_from(tensors)

    def _look(self, by_precedence: list[TrackedOptimizer]) -> tuple[Listing, list[Tensor]]:
        """The listing of everything, and the tensors that its positions refer to."""
        tracked = list(self._context.optimizers.tracked.values())
        digest, tensors = self.source.outline(list(map(_optimizer_of, tracked))) or (None, [])
        if digest is None or (digest, *tracked) != self._outline:
            self.forget()
            self._outline = (digest, *tracked)
        if (listing := self._listings.get(self._key(by_precedence))) is None:
            listing = self._scan(by_precedence, tensors)
            self._listings[self._key(by_precedence)] = listing
        return listing, tensors

    def _key(self, by_precedence: list[TrackedOptimizer]) -> tuple[TrackedOptimizer, ...]:
        """The optimizers' order makes no difference to a listing, unless they share a tensor."""
        return tuple(by_precedence) if self.are_shared else ()

    def _still_held_by(self, tracked: TrackedOptimizer) -> Selection | None:
        """An optimizer's own parameters, without a look at the models. None if they have changed since the last."""
        if (known := self._held.get(tracked)) is None or (optimizer := tracked.optimizer()) is None:
            return None
        ids, listing = known
        tensors = list(itertools.chain(*self.source.groups(optimizer)))
        return listing.select_from(tensors) if list(map(id, tensors)) == ids else None

    def _note_holders(self, by_precedence: list[TrackedOptimizer], listed: dict[int, Parameter]) -> None:
        """`listed` has the recorded parameters in their order, by the ids of their tensors."""
        groups = {own: self.source.groups(found) for own in by_precedence if (found := own.optimizer()) is not None}
        held = {own: list(map(id, itertools.chain(*tensors))) for own, tensors in groups.items()}
        positions = {key: position for ids in held.values() for position, key in enumerate(ids)}
        self.are_shared = len(positions) < sum(map(len, held.values()))
        self._held = {} if self.are_shared else {own: (ids, Listing([])) for own, ids in held.items()}
        for key, parameter in listed.items():
            if parameter.place is not None and (known := self._held.get(parameter.place.optimizer)):
                known[1].parameters.append(replace(parameter, position=positions[key]))

    def _places(self, by_precedence: list[TrackedOptimizer]) -> dict[int, tuple[Tensor, Place]]:
        """Each tensor that an optimizer holds, and where, by the tensor's id."""
        return {
            id(tensor): (tensor, Place(tracked, number, position))
            for tracked in by_precedence
            if (optimizer := tracked.optimizer()) is not None
            for number, group in enumerate(self.source.groups(optimizer))
            for position, tensor in enumerate(group)
        }

    def _scan(self, by_precedence: list[TrackedOptimizer], tensors: list[Tensor]) -> Listing:
        """Adds to `tensors` any that are missing from them, as all are if the source has no outline."""
        source, selects = self.source, self._context.models.selects
        found = source.scan()
        if source is not self.source:  # The scan has met a wrapper that brings its own.
            found = self.source.scan()
        self.devices = sorted({tensor.device for tensor in found.parameters.values()}, key=str)
        positions = {id(tensor): position for position, tensor in enumerate(tensors)}

        def position_of(tensor: Tensor) -> int:
            if positions.setdefault(id(tensor), len(tensors)) == len(tensors):
                tensors.append(tensor)
            return positions[id(tensor)]

        def listed(name: str, tensor: Tensor, owner: int, place: Place | None) -> Parameter:
            optimizer, group = (place.optimizer.name, place.group) if place else (None, None)
            state = (tensor.requires_grad, optimizer, group, self.source.shard(tensor), self.source.whole_shape(tensor))
            return Parameter(name, position_of(tensor), owner, place, state)

        places = self._places(by_precedence)
        parameters = [
            listed(name, tensor, found.owners[name], places.pop(id(tensor), (None, None))[1])
            for name, tensor in found.parameters.items()
        ]
        for tensor, place in places.values():
            name = f"{place.optimizer.name}.param_groups.{place.group}.{place.position}"
            parameters.append(listed(name, tensor, id(place.optimizer.optimizer()), place))
        self._context.events.emit(ParametersScanned, set(positions))
        parameters = [parameter for parameter in parameters if selects(parameter.name)]
        self._note_holders(by_precedence, {id(tensors[parameter.position]): parameter for parameter in parameters})
        return Listing(parameters, {name: position_of(own) for name, own in found.buffers.items() if selects(name)})
