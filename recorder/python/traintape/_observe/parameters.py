"""Gradients, weights, updates and buffers."""

import weakref
from itertools import compress

import torch
from torch import Tensor

from traintape import _torch
from traintape._guard import warn
from traintape._measure.meter import Both
from traintape._measure.tensors import fits
from traintape._native import Reading, Step
from traintape._observe import Context
from traintape._observe.selection import Parameter, Selection, Selections
from traintape._optimizers import held_by

# A frozen weight is measured at the first steps, and then once in so many.
_WATCHED_STEPS = 3
_FROZEN_STEPS = 16

#: What `torch.autograd.grad` returned, by the id of each parameter.
Gradients = dict[int, Tensor | None]


class Parameters:
    def __init__(self, context: Context, selections: Selections) -> None:
        self._context, self._selections = context, selections
        self._keeps_snapshots = context.options.updates
        self._snapshots: dict[str, Tensor] = {}
        #: The last reading of each weight without a snapshot, with the state that it was taken in.
        self._frozen: dict[str, tuple[object, Reading | None]] = {}
        self._moving: set[str] = set()
        self._steps = 0
        self._introduced: dict[str, weakref.ref[Tensor]] = {}

    def gradient_norms(self, moment: str) -> None:
        """Each optimizer's gradients together, which shows what is carried over, thrown away or clipped."""
        context = self._context
        if context.models.hidden_by is not None:
            return
        groups = [(name, held_by(optimizer)) for name, optimizer in context.optimizers.live()]
        for name, tensors in groups or [("", self._selections.everything().tensors)]:
            context.core.gradient_norm(moment, name, context.meter.tensors([tensor.grad for tensor in tensors]))

    def introduce(self, selection: Selection) -> None:
        """Records new and replaced parameters as they are, and gives each trainable one a fitting snapshot."""
        if selection.is_introduced:
            return
        for parameter in selection.parameters:
            name, tensor = parameter.name, parameter.tensor
            if not self._is_introduced(parameter) and (reading := self._context.meter.tensor(tensor)):
                self._introduced[name] = weakref.ref(tensor)
                self._snapshots.pop(name, None)
                self._context.core.initial_weight(name, parameter.held, reading)
            snapshot = self._snapshots.get(name)
            if not tensor.requires_grad and parameter.place is None:
                self._snapshots.pop(name, None)
            elif tensor.requires_grad if snapshot is None else not fits(snapshot, tensor):
                self._take_snapshot(parameter)
        selection.is_introduced = all(map(self._is_introduced, selection.parameters))

    def _is_introduced(self, parameter: Parameter) -> bool:
        known = self._introduced.get(parameter.name)
        return known is not None and known() is parameter.tensor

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
        self, step: Step, selection: Selection, scale: Reading | None, returned: Gradients | None = None
    ) -> None:
        """`scale` is the loss scale that the gradients still carry."""
        found = [tensor.grad if returned is None else returned.get(id(tensor)) for tensor in selection.tensors]
        step.gradients(selection.roster, found, self._context.meter.tensors(found), scale)

    def weights(self, step: Step, selection: Selection, measure: bool) -> list[Both]:
        """Brings the snapshots up to date, if any step needs that, and returns the weights that have one."""
        meter, is_detailed = self._context.meter, step.is_detailed
        if not (is_detailed or measure):
            for parameter in selection.parameters if step.prepares_next else ():
                if parameter.name in self._snapshots:
                    self._take_snapshot(parameter)
            return []
        is_followed = list(map(self._snapshots.__contains__, selection.names))
        snapshots = list(map(self._snapshots.__getitem__, compress(selection.names, is_followed)))
        found = meter.updates(list(compress(selection.tensors, is_followed)), snapshots)
        if is_detailed:
            self._steps += 1
            step.weights(selection.roster, found if all(is_followed) else self._with_the_rest(selection, found))
            if selection.buffers:
                step.buffers(list(selection.buffers), meter.tensors(list(selection.buffers.values())))
        return found

    def _with_the_rest(self, selection: Selection, found: list[Both]) -> list[Both]:
        """Puts the weights without a snapshot among those with one."""
        others = {own.name: own.tensor for own in selection.parameters if own.name not in self._snapshots}
        still, followed = self._measure_changed(others), iter(found)
        return [(still[name], None) if name in still else next(followed) for name in selection.names]

    def _measure_changed(self, weights: dict[str, Tensor]) -> dict[str, Reading | None]:
        """A frozen weight keeps its reading for a while, unless PyTorch has noted a change to it."""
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
        self._selections.forget()
        self._snapshots.clear()
        self._introduced.clear()
