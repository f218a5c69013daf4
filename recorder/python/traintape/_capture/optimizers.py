"""The recorded optimizers: their names, their settings and what they hold."""

import json
import math
import operator
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from traintape import _native
from traintape._inspect.naming import unique
from traintape._inspect.nested import children
from traintape._inspect.objects import as_number, stored

# A group's entries that are not settings, or that schedulers change at every step.
_NOT_SETTINGS = dict.fromkeys(("params", "param_names", "lr"))


def inner_optimizer(optimizer: Any) -> Any:
    """The optimizer within Accelerate's or Lightning's wrapper, whose `step` runs no hooks."""
    while not getattr(type(optimizer).step, "hooked", False) or type(optimizer).__name__.startswith("Lightning"):
        inner = stored(optimizer, "optimizer", stored(optimizer, "_optimizer"))
        if not issubclass(type(inner), Optimizer):
            break
        optimizer = inner
    return optimizer


@dataclass(slots=True, eq=False)
class Known:
    optimizer: weakref.ref[Optimizer]
    name: str
    #: When it last stepped, counted over all optimizers; None before its first step.
    last_step: int | None = None
    #: The steps that this very object has taken since it last had no state.
    steps: int = 0
    #: The very objects that its groups held when it was last described.
    settings: list[Any] = field(default_factory=list)


@dataclass(slots=True)
class Place:
    known: Known
    group: int
    position: int


class Optimizers:
    def __init__(self, core: _native.Recorder) -> None:
        self._core = core
        self._known: dict[int, Known] = {}
        self._settings: dict[str, list[dict[str, Any]]] = {}
        self.steps = 0
        #: Called with an optimizer's id when it dies.
        self.on_death: Callable[[int], None] = lambda _: None

    def __bool__(self) -> bool:
        return bool(self._known)

    def get(self, optimizer: Optimizer) -> Known | None:
        return self._known.get(id(optimizer))

    def add(self, optimizer: Optimizer, name: str | None = None) -> Known:
        """A new optimizer of the same tensors takes over its predecessor's name, and so its series."""
        held = _held_ids(optimizer)
        for key, known in list(self._known.items()):
            other = known.optimizer()
            is_alike = type(other) is type(optimizer) and other is not None and _held_ids(other) == held
            if name is None and is_alike and known.last_step is not None:
                self._known.pop(key, None)
        name = unique(name or type(optimizer).__name__, {known.name for known in self.all()})
        key = id(optimizer)

        def forget(_: object) -> None:
            self._known.pop(key, None)
            self.on_death(key)

        self._known[key] = known = Known(weakref.ref(optimizer, forget), name)
        self.describe(optimizer, known)
        return known

    def all(self) -> list[Known]:
        return list(self._known.values())

    def live(self) -> list[tuple[str, Optimizer]]:
        return [(known.name, found) for known in self.all() if (found := known.optimizer()) is not None]

    def forget(self) -> None:
        self._known.clear()
        self._settings.clear()

    def count_step(self, known: Known) -> None:
        known.last_step = self.steps
        known.steps += 1
        self.steps += 1

    def describe(self, optimizer: Optimizer, known: Known) -> None:
        values = [value for group in groups_of(optimizer) for value in {**group, **_NOT_SETTINGS}.values()]
        if len(values) == len(known.settings) and all(map(operator.is_, values, known.settings)):
            return
        # A list can change and stay the same object.
        known.settings = [] if any(issubclass(type(value), list) for value in values) else values
        groups = [
            {key: value for key, value in group.items() if key not in _NOT_SETTINGS and _is_plain(value)}
            for group in groups_of(optimizer)
        ]
        if groups != self._settings.get(known.name):
            self._settings[known.name] = groups
            self._core.optimizer(known.name, json.dumps({"class": type(optimizer).__name__, "groups": groups}))

    def by_claim(self, first: Known | None) -> list[Known]:
        """A tensor that several hold goes to the last of these: to `first`, or else to whoever stepped last."""
        everyone = self.all()
        if len(everyone) > 1:
            everyone.sort(key=lambda known: (known is first, -1 if known.last_step is None else known.last_step))
        return everyone

    def places(self, first: Known | None) -> dict[int, tuple[Tensor, Place]]:
        """Each tensor and where it is held, by its id."""
        found: dict[int, tuple[Tensor, Place]] = {}
        for known in self.by_claim(first):
            if (optimizer := known.optimizer()) is not None:
                for number, group in enumerate(groups_of(optimizer)):
                    for position, tensor in enumerate(group["params"]):
                        found[id(tensor)] = (tensor, Place(known, number, position))
        return found


def groups_of(optimizer: Optimizer) -> list[dict[str, Any]]:
    """None for a wrapper that computes them; the optimizer within it steps too."""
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


def age_of_state(optimizer: Optimizer, known: Known) -> Tensor | float | None:
    """The steps that an optimizer's state has seen; None if it keeps no state."""
    for state in list(state_of(optimizer)):
        entries = state if type(state) is dict else dict(children(state))
        if (own := as_number(entries.get("step"))) is not None:
            return own
        if any(item is not None for item in entries.values()):
            return known.steps
    return None


def _is_plain(value: Any) -> bool:
    if type(value) in (tuple, list):
        return len(value) <= 4 and all(issubclass(type(item), int | float) and _is_plain(item) for item in value)
    kind = type(value)
    return value is None or issubclass(kind, int) or (issubclass(kind, float) and math.isfinite(value))
