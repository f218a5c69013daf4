"""Measures a large table with sparse gradients, such as an embedding, by the rows that a step changes.

Such a table has no snapshot. The rows that the optimizer is about to change are copied just before its step.
"""

import weakref
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adagrad, Optimizer, SparseAdam

from traintape import _native, _torch
from traintape._capture.optimizers import groups_of, held_by
from traintape._inspect.objects import TensorIdentity, stored
from traintape._measure.meter import Meter, WeightAndUpdate
from traintape._measure.tensors import is_ordinary

#: Without weight decay, these change only the rows that a sparse gradient or a sparse momentum has.
_OPTIMIZERS = (SGD, Adagrad, SparseAdam)
# A smaller table is as quickly read whole.
_LEAST_ELEMENTS = 1 << 20


@dataclass(slots=True)
class _Table:
    identity: TensorIdentity
    moments: _native.TableMoments = field(default_factory=_native.TableMoments)
    #: PyTorch's count of its changes, after its last step.
    version: int | None = None
    #: On a device: how many rows have changed since it was last read whole.
    changed_rows: int = 0
    #: During its step: the rows in order, which of them repeat the one before, and a copy of them.
    before: tuple[Tensor, Tensor, Tensor] | None = None


def _is_large_and_sparse(weight: Tensor) -> bool:
    if type(weight) is not torch.nn.Parameter or (gradient := weight.grad) is None or not gradient.is_sparse:
        return False
    is_by_rows = gradient.sparse_dim() == 1 and weight.is_floating_point() and weight.is_contiguous()
    return is_by_rows and weight.numel() >= _LEAST_ELEMENTS and is_ordinary(weight)


def _rows_to_change(weight: Tensor, optimizer: Optimizer) -> Tensor | None:
    """None if they are too many to be worth it. A row may be in it several times."""
    state: dict[str, Any] = dict.get(stored(optimizer, "state", {}), weight, {})
    parts = [part for part in (weight.grad, state.get("momentum_buffer")) if part is not None]
    if not all(part.is_sparse for part in parts):
        return None
    rows = torch.cat([part._indices()[0] for part in parts])
    return rows if 4 * len(rows) <= len(weight) else None


class SparseTables:
    def __init__(self, meter: Meter, wants_updates: bool) -> None:
        self._meter, self._wants_updates = meter, wants_updates
        #: By each weight's id.
        self.tables: dict[int, _Table] = {}
        #: The optimizer that is about to change some of them.
        self._stepping: weakref.ref[Optimizer] | None = None

    def expect(self, weight: Tensor, owner: object, optimizer: Optimizer | None) -> None:
        """Spares an embedding that is declared to be sparse its first snapshot, which may be most of the memory."""
        if type(optimizer) in _OPTIMIZERS and stored(owner, "sparse") is True and weight.numel() >= _LEAST_ELEMENTS:
            self.tables[id(weight)] = _Table(TensorIdentity(weight))

    def before_step(self, optimizer: Optimizer) -> bool:
        """Copies the rows that the step will change. True if a weight has become such a table, or ceased to be one."""
        self._stepping = None
        if type(optimizer) not in _OPTIMIZERS:
            return False
        known = set(self.tables)
        with _torch.unobserved():
            for group in groups_of(optimizer):
                for weight in group["params"]:
                    if _is_large_and_sparse(weight) and not group.get("weight_decay"):
                        self._copy_rows(weight, optimizer)
                    elif id(weight) in known and weight.grad is not None:
                        del self.tables[id(weight)]
        return known != self.tables.keys()

    def _copy_rows(self, weight: Tensor, optimizer: Optimizer) -> None:
        table = self.tables.pop(id(weight), None)
        if (rows := _rows_to_change(weight, optimizer)) is None:
            return
        if table is None or not table.identity.is_of(weight):
            table = _Table(TensorIdentity(weight))
        table.moments.check(weight, table.version != _torch.version(weight))
        # `unique` would make the host wait for a device.
        rows = rows.sort().values
        repeats = torch.nn.functional.pad(rows[1:] == rows[:-1], (1, 0))[: len(rows)]
        repeats = repeats.reshape(-1, *[1] * (weight.dim() - 1))
        table.before = (rows, repeats, weight.index_select(0, rows).masked_fill_(repeats, 0))
        self.tables[id(weight)], self._stepping = table, weakref.ref(optimizer)

    def after_step(self, is_detailed: bool) -> dict[int, WeightAndUpdate]:
        """The readings of the tables that the step has changed, by each weight's id."""
        optimizer, self._stepping = self._stepping() if self._stepping else None, None
        found: dict[int, WeightAndUpdate] = {}
        with _torch.unobserved():
            for weight in held_by(optimizer) if optimizer is not None else ():
                if (table := self.tables.get(id(weight))) is not None and table.before is not None:
                    found[id(weight)] = self._measure(weight, table, table.before, is_detailed)
                    table.before, table.version = None, _torch.version(weight)
        return found

    def _measure(
        self, weight: Tensor, table: _Table, before: tuple[Tensor, Tensor, Tensor], is_detailed: bool
    ) -> WeightAndUpdate:
        rows, repeats, old = before
        whole, update = table.moments.after(weight, rows), None
        table.changed_rows += len(rows)
        if is_detailed and whole is None and (table.version is None or table.changed_rows >= len(weight)):
            whole, table.changed_rows = self._meter.tensor(weight), 0
        if is_detailed and self._wants_updates:
            update = self._meter.update_of_rows(weight, weight.index_select(0, rows).masked_fill_(repeats, 0), old)
        return whole, update
