"""Gradients, weights, updates and buffers."""

from itertools import compress
from typing import cast

from torch import Tensor

from traintape import _torch
from traintape._capture.optimizers import Known, held_by
from traintape._capture.selection import Selection, Selections
from traintape._measure.meter import Both
from traintape._measure.tensors import fits
from traintape._native import Reading, Step
from traintape._runtime.context import Context
from traintape._signals.snapshots import Snapshots

# A frozen weight is measured at the first steps, and then once in so many.
_WATCHED_STEPS = 3
_FROZEN_STEPS = 16

#: What `torch.autograd.grad` returned, by the id of each parameter.
Gradients = dict[int, Tensor | None]


class Parameters:
    def __init__(self, context: Context, selections: Selections) -> None:
        self._context, self._selections = context, selections
        self.snapshots = Snapshots(context)
        self._copies = self.snapshots.copies
        #: The last reading of each weight without a snapshot, with the state that it was taken in.
        self._frozen: dict[str, tuple[object, Reading | None]] = {}
        self._moving: set[str] = set()
        self._steps = 0
        #: The ids of each parameter's owner and of its tensor. A reference, even a weak one, would do harm.
        self._introduced: dict[str, tuple[int, int]] = {}
        self._names_by_owner: dict[int, set[str]] = {}
        selections.on_scan = self._keep_only

    def gradient_norms(self, moment: str) -> None:
        """Each optimizer's gradients together, which shows what is carried over, thrown away or clipped."""
        context = self._context
        if context.models.hidden_by is not None or self._selections.are_shared():
            return
        groups = [(name, held_by(optimizer)) for name, optimizer in context.optimizers.live()]
        for name, tensors in groups or [("", self._selections.everything().tensors)]:
            context.core.gradient_norm(moment, name, context.meter.tensors([tensor.grad for tensor in tensors]))

    def introduce(self, selection: Selection) -> None:
        """Records new and replaced parameters as they are, and takes the snapshots that can be kept."""
        if selection.listing.is_introduced:
            return
        is_complete, lacking = True, {}
        for parameter, tensor in selection.pairs():
            name, identity = parameter.name, (parameter.owner, id(tensor))
            if self._introduced.get(name) != identity:
                self._forget(name)
                if not (reading := self._context.meter.tensor(tensor)):
                    is_complete = False
                    continue
                self._introduced[name] = identity
                self._names_by_owner.setdefault(parameter.owner, set()).add(name)
                self._context.core.initial_weight(name, parameter.held, reading)
            snapshot = self._copies.get(name)
            if not tensor.requires_grad and parameter.place is None:
                self._copies.pop(name, None)
            elif tensor.requires_grad if snapshot is None else not fits(snapshot, tensor):
                lacking[name] = tensor
        self.snapshots.keep(lacking)
        selection.listing.is_introduced = is_complete

    def _forget(self, name: str) -> None:
        for known in (self._introduced, self._copies, self._frozen):
            known.pop(name, None)
        self._moving.discard(name)

    def _keep_only(self, tensors: set[int]) -> None:
        for name, (_, tensor) in self._introduced.copy().items():
            if tensor not in tensors:
                self._forget(name)

    def forget_owner(self, owner: int) -> None:
        """A module or an optimizer has died. The collector may call this at any point, on any thread."""
        for name in self._names_by_owner.pop(owner, ()):
            if self._introduced.get(name, (None,))[0] == owner:
                self._forget(name)

    def before_change(self, selection: Selection, by: Known | None) -> None:
        """An optimizer, or else the program's own code, is about to change the weights."""
        if self.snapshots.are_borrowed:
            pairs = [pair for pair in selection.pairs() if by is None or (pair[0].place and pair[0].place.known is by)]
            self.snapshots.borrow({own.name: tensor for own, tensor in pairs if tensor.requires_grad}, by)

    def gradients(
        self, step: Step, selection: Selection, scale: Reading | None, returned: Gradients | None = None
    ) -> None:
        """`scale` is the loss scale that the gradients still carry."""
        found = [tensor.grad if returned is None else returned.get(id(tensor)) for tensor in selection.tensors]
        step.gradients(selection.listing.roster, found, self._context.meter.tensors(found), scale)

    def weights(self, step: Step, selection: Selection, measure: bool) -> list[Both]:
        """Brings the snapshots up to date, if any step needs that, and returns the weights that have one."""
        meter, is_detailed, names = self._context.meter, step.is_detailed, selection.listing.names
        if not (is_detailed or measure):
            for name, weight in zip(names, selection.tensors, strict=True) if step.prepares_next else ():
                self.snapshots.refresh(name, weight)
            return []
        snapshots = list(map(self._copies.get, names))
        is_followed = [snapshot is not None for snapshot in snapshots]
        followed = cast(list[Tensor], list(compress(snapshots, is_followed)))
        found = meter.updates(list(compress(selection.tensors, is_followed)), followed)
        if is_detailed:
            self._steps += 1
            readings = found if all(is_followed) else self._with_the_rest(selection, is_followed, found)
            step.weights(selection.listing.roster, readings)
            if selection.buffers:
                step.buffers(list(selection.buffers), meter.tensors(list(selection.buffers.values())))
        return found

    def _with_the_rest(self, selection: Selection, is_followed: list[bool], found: list[Both]) -> list[Both]:
        """Puts the weights without a snapshot among those with one."""
        names = selection.listing.names
        others = {name: own for name, own, skip in zip(names, selection.tensors, is_followed, strict=True) if not skip}
        still, followed = self._measure_changed(others), iter(found)
        return [(still[name], None) if name in still else next(followed) for name in names]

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
        return {name: self._frozen.get(name, (None, None))[1] for name in weights}

    def release(self) -> None:
        self._selections.forget()
        self.snapshots.release()
        for known in (self._introduced, self._names_by_owner, self._frozen, self._moving):
            known.clear()
