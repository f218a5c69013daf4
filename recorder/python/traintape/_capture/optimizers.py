"""The recorded optimizers: their names, their settings and what they hold."""

import json
import math
import operator
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from traintape import _native
from traintape._inspect.naming import unique
from traintape._inspect.objects import stored
from traintape._inspect.roles import family_of
from traintape._runtime.events import OwnerDied
from traintape._runtime.observers import Events

# A group's entries that are not settings, or that schedulers change at every step.
_NOT_SETTINGS = dict.fromkeys(("params", "param_names", "lr"))


@dataclass(slots=True, eq=False)
class TrackedOptimizer:
    optimizer: weakref.ref[Optimizer]
    name: str
    #: When it last stepped, counted over all optimizers; None before its first step.
    last_step: int | None = None
    #: The steps that this object has taken since it last had no state.
    steps: int = 0
    #: The objects that its groups held as settings when it was last described.
    settings: list[Any] = field(default_factory=list)
    #: The number of the trainer that it last stepped for.
    trainer: int | None = None


class Optimizers:
    def __init__(self, core: _native.Recorder, events: Events) -> None:
        self._core, self._events = core, events
        #: By each optimizer's id. An entry goes when its optimizer dies, so loop only over a copy.
        self.tracked: dict[int, TrackedOptimizer] = {}
        self._settings: dict[str, list[dict[str, Any]]] = {}
        #: The steps of all optimizers together.
        self.steps = 0

    def add(self, optimizer: Optimizer, name: str | None = None) -> TrackedOptimizer:
        """A new optimizer of the same tensors takes over its predecessor's name, and so continues its series."""
        held = _held_ids(optimizer)
        for key, tracked in list(self.tracked.items()):
            other = tracked.optimizer()
            may_be_replaced = name is None and tracked.last_step is not None and type(other) is type(optimizer)
            if may_be_replaced and other is not None and _held_ids(other) == held:
                self.tracked.pop(key, None)
        name = unique(name or type(optimizer).__name__, {tracked.name for tracked in list(self.tracked.values())})
        key = id(optimizer)

        def forget(_: object) -> None:
            self.tracked.pop(key, None)
            self._events.emit_unguarded(OwnerDied, key)

        self.tracked[key] = tracked = TrackedOptimizer(weakref.ref(optimizer, forget), name)
        self.describe(optimizer, tracked)
        return tracked

    def live(self) -> list[Optimizer]:
        return [found for tracked in list(self.tracked.values()) if (found := tracked.optimizer()) is not None]

    def forget(self) -> None:
        self.tracked.clear()
        self._settings.clear()

    def count_step(self, tracked: TrackedOptimizer) -> None:
        tracked.last_step = self.steps
        tracked.steps += 1
        self.steps += 1

    def describe(self, optimizer: Optimizer, tracked: TrackedOptimizer) -> None:
        """Records an optimizer's settings, if they have changed."""
        values: list[Any] = []
        for group in groups_of(optimizer):
            values += {**group, **_NOT_SETTINGS}.values()
        if len(values) == len(tracked.settings) and all(map(operator.is_, values, tracked.settings)):
            return
        # A list can change and stay the same object.
        tracked.settings = [] if any(issubclass(type(value), list) for value in values) else values
        groups = [
            {key: value for key, value in group.items() if key not in _NOT_SETTINGS and _is_plain(value)}
            for group in groups_of(optimizer)
        ]
        if groups != self._settings.get(tracked.name):
            self._settings[tracked.name] = groups
            detail = {"class": type(optimizer).__name__, "family": family_of(optimizer), "groups": groups}
            self._core.optimizer(tracked.name, json.dumps(detail))

    def by_precedence(self, stepping: TrackedOptimizer | None) -> list[TrackedOptimizer]:
        """A tensor that several hold counts for the last of these: `stepping`, or else the one that stepped last."""
        everyone = list(self.tracked.values())
        if len(everyone) > 1:
            everyone.sort(key=lambda own: (own is stepping, -1 if own.last_step is None else own.last_step))
        return everyone


def groups_of(optimizer: Optimizer) -> list[dict[str, Any]]:
    """Empty for a wrapper that computes them. The optimizer within it steps too."""
    groups: list[dict[str, Any]] = stored(optimizer, "param_groups", [])
    return groups


def state_of(optimizer: Optimizer) -> Iterable[Any]:
    state = stored(optimizer, "state")
    return dict.values(state) if issubclass(type(state), dict) else ()


def ids_with_state(optimizer: Optimizer | None) -> set[int]:
    state = stored(optimizer, "state")
    return set(map(id, dict.keys(state))) if issubclass(type(state), dict) else set()


def held_by(optimizer: Optimizer) -> list[Tensor]:
    return [tensor for group in groups_of(optimizer) for tensor in group["params"]]


def _held_ids(optimizer: Optimizer) -> set[int]:
    return set(map(id, held_by(optimizer)))


def _is_plain(value: Any) -> bool:
    if type(value) in (tuple, list):
        return len(value) <= 4 and all(issubclass(type(item), int | float) and _is_plain(item) for item in value)
    kind = type(value)
    return value is None or issubclass(kind, int) or (issubclass(kind, float) and math.isfinite(value))
