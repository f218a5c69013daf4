"""Gradients, weights, updates and buffers."""

import weakref
from dataclasses import dataclass

import torch
from torch import Tensor

from traintape._guard import warn
from traintape._measure.meter import fits, shard_of
from traintape._native import Reading, Step
from traintape._observe import Context
from traintape._optimizers import Known, Place, held_by

# An optimizer that has not stepped while others did this often may never; its tensors are then
# recorded with theirs, so that the trace shows them standing still.
_PATIENCE = 8

#: What `torch.autograd.grad` returned, by the id of each parameter.
Gradients = dict[int, Tensor | None]


@dataclass(slots=True)
class Parameter:
    name: str
    tensor: Tensor
    place: Place | None

    def is_in(self, known: Known) -> bool:
        return self.place is not None and self.place.known is known

    @property
    def held(self) -> tuple[bool, str | None, int | None, int | None]:
        name, group = (self.place.known.name, self.place.group) if self.place else (None, None)
        return self.tensor.requires_grad, name, group, shard_of(self.tensor)


@dataclass(slots=True)
class Selection:
    """The tensors that one step records."""

    parameters: list[Parameter]
    buffers: dict[str, Tensor]


class Parameters:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._keeps_snapshots = context.options.updates
        self._snapshots: dict[str, Tensor] = {}
        self._introduced: dict[str, weakref.ref[Tensor]] = {}

    def everything(self, first: Known | None = None) -> Selection:
        models = self._context.models
        tensors = models.scan()
        if models.hidden_by is not None:
            self._say_hidden(models.hidden_by)
            return Selection([], {})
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

    def gradient_norms(self, moment: str) -> None:
        """Each optimizer's gradients together, which shows what is carried over, thrown away or clipped."""
        context = self._context
        if context.models.hidden_by is not None:
            return
        groups = [(name, held_by(optimizer)) for name, optimizer in context.optimizers.live()]
        for name, tensors in groups or [("", [parameter.tensor for parameter in self.everything().parameters])]:
            readings = (context.meter.tensor(tensor.grad) for tensor in tensors if tensor.grad is not None)
            context.core.gradient_norm(moment, name, [reading for reading in readings if reading])

    def of_optimizer(self, known: Known, with_the_rest: bool) -> Selection:
        """An optimizer's own parameters, and perhaps all tensors that no other one accounts for."""
        everything = self.everything(known)
        impatient = self._context.optimizers.steps >= _PATIENCE

        def belongs(place: Place | None) -> bool:
            if place is None:
                return with_the_rest
            return place.known is known or (with_the_rest and impatient and place.known.last_step is None)

        parameters = [parameter for parameter in everything.parameters if belongs(parameter.place)]
        return Selection(parameters, everything.buffers if with_the_rest else {})

    def introduce(self, selection: Selection) -> None:
        """Records new and replaced parameters as they are, and gives each trainable one a fitting snapshot."""
        for parameter in selection.parameters:
            name, tensor = parameter.name, parameter.tensor
            is_new = name not in self._introduced or self._introduced[name]() is not tensor
            if is_new and (reading := self._context.meter.tensor(tensor)):
                self._introduced[name] = weakref.ref(tensor)
                self._snapshots.pop(name, None)
                self._context.core.initial_weight(name, parameter.held, reading)
            snapshot = self._snapshots.get(name)
            if not tensor.requires_grad and parameter.place is None:
                self._snapshots.pop(name, None)
            elif tensor.requires_grad if snapshot is None else not fits(snapshot, tensor):
                self._take_snapshot(parameter)

    def _take_snapshot(self, parameter: Parameter) -> None:
        if not self._keeps_snapshots:
            return
        try:
            snapshot = self._context.meter.snapshot(parameter.tensor, self._snapshots.pop(parameter.name, None))
        except (torch.cuda.OutOfMemoryError, MemoryError):
            self._keeps_snapshots = False
            self._snapshots.clear()
            self._context.guard.unseen("updates", "there was no memory for a copy of the weights")
            warn("no memory for a copy of the weights, so updates are not recorded; updates=False skips the attempt")
        else:
            if snapshot is not None:
                self._snapshots[parameter.name] = snapshot

    def gradients(
        self, step: Step, parameters: list[Parameter], scale: Reading | None, returned: Gradients | None = None
    ) -> None:
        """`scale` is the loss scale that the gradients still carry."""
        for parameter in parameters:
            tensor = parameter.tensor
            gradient = tensor.grad if returned is None else returned.get(id(tensor))
            if gradient is None:
                step.gradient(parameter.name, None, None)
            elif reading := self._context.meter.tensor(gradient):
                step.gradient(parameter.name, reading, scale)

    def weights(self, step: Step, selection: Selection, measure: bool) -> list[Reading]:
        """Brings the snapshots up to date, if any step needs that, and returns the updates."""
        meter, updates = self._context.meter, []
        is_detailed = step.is_detailed
        for parameter in selection.parameters:
            snapshot = self._snapshots.get(parameter.name)
            if not (is_detailed or measure):
                if step.prepares_next and snapshot is not None:
                    self._take_snapshot(parameter)
                continue
            if snapshot is not None and fits(snapshot, parameter.tensor):
                weight, update = meter.update(parameter.tensor, snapshot)
            else:
                weight, update = meter.tensor(parameter.tensor), None
            if update:
                updates.append(update)
            if weight and is_detailed:
                step.weight(parameter.name, parameter.held, weight, update)
        for name, buffer in selection.buffers.items() if is_detailed else ():
            if reading := meter.tensor(buffer):
                step.buffer(name, reading)
        return updates

    def release(self) -> None:
        self._snapshots.clear()
        self._introduced.clear()
