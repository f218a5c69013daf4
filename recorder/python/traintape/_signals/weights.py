"""The statistics of each weight, of its update, and of each buffer."""

import operator
from itertools import compress, repeat
from typing import Any

from torch import Tensor

from traintape import _torch
from traintape._capture.parameters import Selection
from traintape._inspect.objects import WeakIdentityMap
from traintape._measure.meter import WeightAndUpdate
from traintape._measure.snapshots import Snapshots
from traintape._measure.sparse_tables import SparseTables
from traintape._measure.tensors import fits
from traintape._native import Reading, Step
from traintape._runtime.context import Context
from traintape._runtime.events import (
    ModelAboutToRun,
    ModelsChanged,
    OptimizerStepping,
    OwnerDied,
    ParametersScanned,
    ParametersSelected,
    WeightsChanged,
    WeightsChanging,
)
from traintape._runtime.observers import Subscriber, on
from traintape._runtime.patches import Undo

# A frozen weight is measured at the first steps, and from then on at intervals.
_WATCHED_STEPS = 3
_FROZEN_INTERVAL = 16
_type_and_place = operator.attrgetter("dtype", "device")


class Weights(Subscriber):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._snapshots = Snapshots(context)
        self._copies = self._snapshots.copies
        self._sparse = SparseTables(self.meter, self.options.updates)
        #: The listings whose parameters all have their initial value in the trace, and a snapshot that fits.
        self._introduced_listings: WeakIdentityMap[bool] = WeakIdentityMap()
        #: The last reading of each weight without a snapshot, with the state that it was taken in.
        self._frozen: dict[str, tuple[object, Reading | None]] = {}
        self._moving: set[str] = set()
        #: Two readings of a weight in one state, until their numbers have arrived from its device.
        self._to_compare: dict[str, tuple[Reading, Reading]] = {}
        self._has_compared = False
        self._steps = 0
        #: The ids of each parameter's owner and of its tensor. A reference, even a weak one, would do harm.
        self._introduced: dict[str, tuple[int, int]] = {}
        self._names_by_owner: dict[int, set[str]] = {}

    def install(self) -> list[Undo]:
        return [self._release]

    @on(ParametersSelected)
    def _introduce(self, event: ParametersSelected) -> None:
        """Records new and replaced parameters as they are, and takes the snapshots that can be kept."""
        selection = event.selection
        if self._introduced_listings.get(selection.listing):
            return
        is_complete, lacking = True, {}
        for parameter, tensor in selection.pairs():
            name, identity = parameter.name, (parameter.owner, id(tensor))
            if self._introduced.get(name) != identity:
                self._forget(name)
                if not (reading := self.meter.tensor(tensor)):
                    is_complete = False
                    continue
                self._introduced[name] = identity
                self._names_by_owner.setdefault(parameter.owner, set()).add(name)
                self.core.initial_weight(name, parameter.state, reading)
                if parameter.place is not None and (layer := self.models.layers.get(parameter.owner)) is not None:
                    self._sparse.expect(tensor, layer.module(), parameter.place.optimizer.optimizer())
            snapshot = self._copies.get(name)
            if (not tensor.requires_grad and parameter.place is None) or id(tensor) in self._sparse.tables:
                self._copies.pop(name, None)
            elif tensor.requires_grad if snapshot is None else not fits(snapshot, tensor):
                lacking[name] = tensor
        self._snapshots.keep(lacking)
        self._introduced_listings[selection.listing] = is_complete

    def _forget(self, name: str) -> None:
        self._sparse.tables.pop(self._introduced.get(name, (0, 0))[1], None)
        for known in (self._introduced, self._copies, self._frozen, self._to_compare):
            known.pop(name, None)
        self._moving.discard(name)

    @on(ParametersScanned)
    def _forget_removed(self, event: ParametersScanned) -> None:
        for name, (_, tensor) in self._introduced.copy().items():
            if tensor not in event.tensor_ids:
                self._forget(name)

    @on(OwnerDied)
    def _forget_owner(self, event: OwnerDied) -> None:
        for name in self._names_by_owner.pop(event.owner_id, ()):
            if self._introduced.get(name, (None,))[0] == event.owner_id:
                self._forget(name)

    @on(ModelsChanged)
    def _forget_replaced_models(self, event: ModelsChanged) -> None:
        if event.is_fresh_start:
            self._release()

    @on(ModelAboutToRun)
    def _make_room(self, _: ModelAboutToRun) -> None:
        self._snapshots.before_activations()

    @on(OptimizerStepping)
    def _copy_sparse_rows(self, event: OptimizerStepping) -> None:
        if self._sparse.before_step(event.optimizer):
            self._introduced_listings.clear()

    @on(WeightsChanging)
    def _borrow_snapshots(self, event: WeightsChanging) -> None:
        if self._snapshots.tight_devices:
            selection, optimizer = event
            changing = {
                own.name: tensor
                for own, tensor in selection.pairs()
                if optimizer is None or (own.place and own.place.optimizer is optimizer)
                if tensor.requires_grad and id(tensor) not in self._sparse.tables
            }
            self._snapshots.borrow(changing, optimizer)

    @on(WeightsChanged)
    def _after_step(self, event: WeightsChanged) -> None:
        step, selection, is_certain = event
        try:
            tables = self._sparse.after_step(step.is_detailed) if self._sparse.tables else {}
            if step.is_detailed or not is_certain:
                self._measure(step, selection, is_certain, tables)
            elif step.prepares_next:
                for name, weight in zip(selection.listing.names, selection.tensors, strict=True):
                    self._snapshots.refresh(name, weight)
        finally:
            if self._snapshots.tight_devices:
                self._snapshots.give_back()

    def _measure(self, step: Step, selection: Selection, is_certain: bool, tables: dict[int, WeightAndUpdate]) -> None:
        """It also brings the snapshots up to date."""
        # In one go, since a dying module takes its snapshots away at any moment.
        snapshots = list(map(self._copies.get, selection.listing.names))
        has_snapshot = list(map(operator.is_not, snapshots, repeat(None)))
        copies: list[Any] = list(compress(snapshots, has_snapshot))
        found = self.meter.updates(list(compress(selection.tensors, has_snapshot)), copies)
        if step.is_detailed:
            self._steps += 1
            readings = found if all(has_snapshot) else self._with_the_rest(selection, has_snapshot, found, tables)
            step.weights(selection.listing.table, readings)
            if selection.buffers:
                step.buffers(list(selection.buffers), self.meter.tensors(list(selection.buffers.values())))
        # Without snapshots a change cannot be seen, and each backward pass counts as a step.
        if not is_certain and (updates := [update for _, update in found if update]):
            step.only_if_changed(updates)

    def _with_the_rest(
        self,
        selection: Selection,
        has_snapshot: list[bool],
        found: list[WeightAndUpdate],
        tables: dict[int, WeightAndUpdate],
    ) -> list[WeightAndUpdate]:
        """Puts the weights without a snapshot among those with one."""
        names = selection.listing.names
        others = dict(compress(zip(names, selection.tensors, strict=True), map(operator.not_, has_snapshot)))
        known = dict(zip(compress(names, has_snapshot), found, strict=True))
        if tables:
            known |= {name: tables[id(others.pop(name))] for name, own in list(others.items()) if id(own) in tables}
        known.update(zip(others, zip(self._measure_changed(others), repeat(None)), strict=True))
        return list(map(known.__getitem__, names))

    def _measure_changed(self, weights: dict[str, Tensor]) -> list[Reading | None]:
        """A frozen weight keeps its reading for a while, unless PyTorch has noted a change to it."""
        self._find_moving()
        is_due = self._steps <= _WATCHED_STEPS or not self._has_compared or self._steps % _FROZEN_INTERVAL == 0
        tensors = list(weights.values())
        states = zip(map(id, tensors), _torch.versions(tensors), map(_type_and_place, tensors), strict=True)
        known = list(map(self._frozen.get, weights, repeat((None, None))))
        changed = [
            (at, name, state)
            for at, (name, state) in enumerate(zip(weights, states, strict=True))
            if is_due or known[at][0] != state or tensors[at].requires_grad or name in self._moving
        ]
        readings = self.meter.tensors([tensors[at] for at, _, _ in changed])
        for (at, name, state), reading in zip(changed, readings, strict=True):
            if known[at][0] == state and (earlier := known[at][1]) and reading:
                self._to_compare.setdefault(name, (earlier, reading))
            known[at] = self._frozen[name] = (state, reading)
        return [reading for _, reading in known]

    def _find_moving(self) -> None:
        """A weight that moves through `.data`, as an average does, leaves no other sign than its readings."""
        for name, (earlier, later) in self._to_compare.copy().items():
            if (before := earlier.statistics()) and (after := later.statistics()):
                self._has_compared = True
                self._to_compare.pop(name, None)
                if before != after:
                    self._moving.add(name)

    def _release(self) -> None:
        self._snapshots.release()
        self._to_compare.clear()
        for known in (self._introduced, self._names_by_owner, self._frozen, self._moving, self._sparse.tables):
            known.clear()
