"""Gradients, weights, updates and buffers."""

import weakref
from dataclasses import dataclass

import torch
from torch import Tensor

from traintape import _torch
from traintape._guard import warn
from traintape._measure.meter import fits, shard_of
from traintape._native import Reading, Step
from traintape._observe import Context
from traintape._optimizers import Known, Place, held_by

# An optimizer that has not stepped while others did this often may never; its tensors are then
# recorded with theirs, so that the trace shows them standing still.
_PATIENCE = 8
# A frozen weight is measured at the first steps, and then once in so many.
_WATCHED_STEPS = 3
_FROZEN_STEPS = 16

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
        #: The last reading of each weight without a snapshot, with the state that it was taken in.
        self._frozen: dict[str, tuple[object, Reading | None]] = {}
        self._moving: set[str] = set()
        self._steps = 0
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
            readings = context.meter.tensors([gradient for tensor in tensors if (gradient := tensor.grad) is not None])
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
        found = [own.tensor.grad if returned is None else returned.get(id(own.tensor)) for own in parameters]
        readings = iter(self._context.meter.tensors([gradient for gradient in found if gradient is not None]))
        for parameter, gradient in zip(parameters, found, strict=True):
            if gradient is None:
                step.gradient(parameter.name, None, None)
            elif reading := next(readings):
                step.gradient(parameter.name, reading, scale)

    def weights(self, step: Step, selection: Selection, measure: bool) -> list[Reading]:
        """Brings the snapshots up to date, if any step needs that, and returns the updates."""
        meter, snapshots, is_detailed = self._context.meter, self._snapshots, step.is_detailed
        if not (is_detailed or measure):
            for parameter in selection.parameters if step.prepares_next else ():
                if parameter.name in snapshots:
                    self._take_snapshot(parameter)
            return []
        followed = {
            own.name: own.tensor
            for own in selection.parameters
            if own.name in snapshots and fits(snapshots[own.name], own.tensor)
        }
        found = dict(
            zip(followed, meter.updates(list(followed.values()), [snapshots[name] for name in followed]), strict=True)
        )
        if is_detailed:
            others = {own.name: own.tensor for own in selection.parameters if own.name not in followed}
            still = self._measure_changed(others)
            for parameter in selection.parameters:
                weight, update = found.get(parameter.name) or (still[parameter.name], None)
                if weight:
                    step.weight(parameter.name, parameter.held, weight, update)
            for name, reading in zip(selection.buffers, meter.tensors(list(selection.buffers.values())), strict=True):
                if reading:
                    step.buffer(name, reading)
        return [update for _, update in found.values() if update]

    def _measure_changed(self, weights: dict[str, Tensor]) -> dict[str, Reading | None]:
        """A frozen weight keeps its reading for a while, unless PyTorch has noted a change to it."""
        self._steps += 1
        known = self._frozen if self._steps > _WATCHED_STEPS and self._steps % _FROZEN_STEPS else {}
        states = {
            name: (id(weight), _torch.version(weight), weight.dtype, weight.device) for name, weight in weights.items()
        }
        changed = {
            name: weight
            for name, weight in weights.items()
            if weight.requires_grad
            or not weight.is_cpu
            or name in self._moving
            or known.get(name, (None,))[0] != states[name]
        }
        for name, reading in zip(changed, self._context.meter.tensors(list(changed.values())), strict=True):
            state, earlier = self._frozen.get(name, (None, None))
            # One that moves through `.data`, as an average does, leaves no other sign.
            if state == states[name] and earlier and reading and earlier.statistics() != reading.statistics():
                self._moving.add(name)
            self._frozen[name] = (states[name], reading)
        return {name: self._frozen[name][1] for name in weights}

    def release(self) -> None:
        self._snapshots.clear()
        self._introduced.clear()
