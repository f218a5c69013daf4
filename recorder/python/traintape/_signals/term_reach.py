"""Whether each term of a loss has a way back to the weights of the optimizer that steps after it."""

from collections import Counter
from typing import Any

from traintape._capture.optimizers import held_by
from traintape._inspect.graph import leaf_ids_beneath
from traintape._native import Signal, read_number
from traintape._runtime.events import BackwardEnded, OptimizerStepping
from traintape._runtime.observers import Subscriber, on
from traintape._runtime.trainers import OfTrainer

TERM_REACHES = Signal("term_reaches")
# A graph takes long to search, so only these of the steps with one set of terms are looked at.
_LOOKED_AT = {1, 2, 64, 1024, 16384}
_MOST_SETS = 16


class TermReach(Subscriber):
    #: The steps that each set of terms has had.
    _steps = OfTrainer[Counter[tuple[str, ...]]](Counter)
    #: Of the last backward pass: its terms' names, and the ids of the tensors that each reaches.
    _last = OfTrainer[tuple[tuple[str, ...], dict[str, set[int]]] | None](lambda: None)
    _has_stepped = OfTrainer(bool)

    @on(BackwardEnded)
    def _search(self, event: BackwardEnded) -> None:
        if not event.terms:
            self._last = None
            return
        nodes: dict[str, list[Any]] = {}
        for term in event.terms:
            if term.nodes:
                nodes.setdefault(term.name, []).extend(term.nodes)
        names, steps = tuple(nodes), self._steps
        if self._last is not None and self._last[0] == names and not self._has_stepped:
            return  # A further micro-batch.
        self._last, self._has_stepped = (names, {}), False
        if names in steps or len(steps) < _MOST_SETS:
            steps[names] += 1
        if steps[names] in _LOOKED_AT:
            self._last = (names, {name: ids for name in names if (ids := leaf_ids_beneath(nodes[name])) is not None})

    @on(OptimizerStepping)
    def _record(self, event: OptimizerStepping) -> None:
        if (last := self._last) is not None:
            self._has_stepped = True
            for name, ids in last[1].items():
                reaches = not ids.isdisjoint(map(id, held_by(event.optimizer)))
                self.record(TERM_REACHES, event, read_number(reaches), of=name)
