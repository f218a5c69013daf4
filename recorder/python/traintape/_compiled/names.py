"""Tells which recorded module a graph's layer is in this call, by the parameter that the call was given."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from traintape._capture.models import Layer, Models
from traintape._compiled.layers import PlannedLayer
from traintape._inspect.objects import TensorIdentity, members

# Bounds what is kept for a program that makes new parameters at each step.
_MOST_KNOWN = 100_000


class LayerNames:
    def __init__(self, models: Models) -> None:
        self._models = models
        self._known: dict[tuple[PlannedLayer, int], tuple[TensorIdentity, Layer | None]] = {}

    def forget(self) -> None:
        self._known.clear()

    def layers(self, planned: Sequence[PlannedLayer], inputs: Sequence[Any]) -> list[Layer | None]:
        found, holders = [], None
        if len(self._known) > _MOST_KNOWN:
            self.forget()
        for layer in planned:
            parameter = inputs[layer.parameter]
            known = self._known.get((layer, id(parameter)))
            if known is None or not known[0].is_of(parameter):
                holders = holders or _Holders(self._models)
                known = self._known[layer, id(parameter)] = (TensorIdentity(parameter), holders.find(layer, parameter))
            found.append(known[1])
        return found


class _Holders:
    """The modules that hold each parameter just now. A sharded one holds its whole parameters only while it runs."""

    def __init__(self, models: Models) -> None:
        self._names: dict[int, list[str]] = defaultdict(list)
        self._layers: dict[str, list[Layer]] = defaultdict(list)
        for layer in models.layers.copy().values():
            if (module := layer.module()) is not None:
                self._layers[layer.name].append(layer)
                for _, parameter in members(module, "_parameters"):
                    self._names[id(parameter)].append(layer.name)

    def find(self, planned: PlannedLayer, parameter: Any) -> Layer | None:
        """A holder, or the nearest module around one, as with a parametrization. None if several fit equally."""
        fitting = (self._around(name, planned.module_class) for name in self._names.get(id(parameter), ()))
        candidates = {layer.name: layer for layer in fitting if layer}
        likeness = {name: _common_ending(name.split("."), planned.path) for name in candidates}
        best = [name for name in candidates if likeness[name] == max(likeness.values())]
        return candidates[best[0]] if len(best) == 1 else None

    def _around(self, name: str, module_class: type) -> Layer | None:
        while True:
            found = next((layer for layer in self._layers.get(name, ()) if type(layer.module()) is module_class), None)
            if found or not name:
                return found
            name = name.rpartition(".")[0]


def _common_ending(left: Sequence[str], right: Sequence[str]) -> int:
    pairs = zip(reversed(left), reversed(right), strict=False)
    return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
