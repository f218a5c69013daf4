"""Which parameters and buffers a step records, and under what names."""

import functools
from dataclasses import dataclass, field

from torch import Tensor

from traintape import _native
from traintape._guard import warn
from traintape._measure.tensors import shard_of
from traintape._observe import Context
from traintape._optimizers import Known, Place

# An optimizer that has not stepped while others did this often may never; its tensors are then
# recorded with theirs, so that the trace shows them standing still.
_PATIENCE = 8


@dataclass(slots=True)
class Parameter:
    name: str
    tensor: Tensor
    place: Place | None

    @property
    def held(self) -> tuple[bool, str | None, int | None, int | None]:
        name, group = (self.place.known.name, self.place.group) if self.place else (None, None)
        return self.tensor.requires_grad, name, group, shard_of(self.tensor)


@dataclass
class Selection:
    """The tensors that one step records."""

    parameters: list[Parameter]
    buffers: dict[str, Tensor] = field(default_factory=dict)
    #: Whether the trace has each parameter's initial value, and its snapshot fits.
    is_introduced: bool = False

    @functools.cached_property
    def names(self) -> list[str]:
        return [parameter.name for parameter in self.parameters]

    @functools.cached_property
    def tensors(self) -> list[Tensor]:
        return [parameter.tensor for parameter in self.parameters]

    @functools.cached_property
    def roster(self) -> _native.Roster:
        return _native.Roster([(parameter.name, parameter.held) for parameter in self.parameters])


class Selections:
    """Keeps each selection for as long as the models and optimizers stay as they are."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._outline: tuple[object, ...] = ()
        self._kept: dict[object, Selection] = {}
        context.models.on_death = self.forget

    def forget(self) -> None:
        self._kept.clear()

    def _look(self) -> None:
        models, everyone = self._context.models, self._context.optimizers.all()
        outline = (_native.outline(models.roots(), [known.optimizer() for known in everyone]), *everyone)
        if outline[0] is None or outline != self._outline or models.hidden_by is not None:
            self._outline = outline
            self.forget()

    def everything(self, first: Known | None = None) -> Selection:
        self._look()
        key = tuple(self._context.optimizers.by_claim(first))
        return self._kept.get(key) or self._kept.setdefault(key, self._scan(first))

    def of_optimizer(self, known: Known, with_the_rest: bool) -> Selection:
        """An optimizer's own parameters, and perhaps all tensors that no other one accounts for."""
        everything, optimizers = self.everything(known), self._context.optimizers
        everyone = optimizers.by_claim(known)
        if with_the_rest and len(everyone) == 1:
            return everything
        is_impatient = with_the_rest and optimizers.steps >= _PATIENCE
        owners = (*(other for other in everyone if other is known or (is_impatient and other.last_step is None)),)
        key = (*everyone, owners, with_the_rest)
        if (selection := self._kept.get(key)) is None:
            parameters = [
                own for own in everything.parameters if (own.place.known in owners if own.place else with_the_rest)
            ]
            selection = self._kept[key] = Selection(parameters, everything.buffers if with_the_rest else {})
        return selection

    def _scan(self, first: Known | None) -> Selection:
        models = self._context.models
        tensors = models.scan()
        if models.hidden_by is not None:
            self._say_hidden(models.hidden_by)
            return Selection([])
        places = self._context.optimizers.places(first)
        parameters = [
            Parameter(name, tensor, places.pop(id(tensor), None))
            for name, tensor in tensors.parameters.items()
            if tensor.is_leaf
        ]
        for place in places.values():
            parameters.append(
                Parameter(f"{place.known.name}.param_groups.{place.group}.{place.position}", place.tensor, place)
            )
        return Selection(
            [parameter for parameter in parameters if models.selects(parameter.name)],
            {name: buffer for name, buffer in tensors.buffers.items() if models.selects(name)},
        )

    def _say_hidden(self, library: str) -> None:
        reason = f"{library} keeps parameters in flat copies, so their gradients, weights and updates are not observed"
        if self._context.guard.unseen("parameters", reason):
            warn(f"{reason}; activations and their gradients, losses, rates and batches are")
