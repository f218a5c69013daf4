"""The recorded optimizers: their names, their settings and what they hold."""

import json
import math
import operator
import weakref
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from traintape import _native
from traintape._naming import unique

# A group's entries that are not settings, or that schedulers change at every step.
_NOT_SETTINGS = dict.fromkeys(("params", "param_names", "lr"))
_NUMBERS = (Tensor, int, float)


def inner_optimizer(optimizer: Any) -> Any:
    """The optimizer within Accelerate's or Lightning's wrapper, whose `step` runs no hooks."""
    while not getattr(type(optimizer).step, "hooked", False) or type(optimizer).__name__.startswith("Lightning"):
        inner = getattr(optimizer, "optimizer", None)
        if not isinstance(inner, Optimizer):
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
    tensor: Tensor


class Optimizers:
    def __init__(self, core: _native.Recorder) -> None:
        self._core = core
        self._known: dict[int, Known] = {}
        self._settings: dict[str, list[dict[str, Any]]] = {}
        self.steps = 0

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
                del self._known[key]
        name = unique(name or type(optimizer).__name__, {known.name for known in self._known.values()})
        key, everyone = id(optimizer), self._known
        everyone[key] = Known(weakref.ref(optimizer, lambda _: everyone.pop(key, None)), name)
        self.describe(optimizer, everyone[key])
        return everyone[key]

    def all(self) -> list[Known]:
        return list(self._known.values())

    def live(self) -> list[tuple[str, Optimizer]]:
        return [(known.name, found) for known in self.all() if (found := known.optimizer())]

    def forget(self) -> None:
        self._known.clear()
        self._settings.clear()

    def count_step(self, known: Known) -> None:
        known.last_step = self.steps
        known.steps += 1
        self.steps += 1

    def describe(self, optimizer: Optimizer, known: Known) -> None:
        values = [value for group in optimizer.param_groups for value in {**group, **_NOT_SETTINGS}.values()]
        if len(values) == len(known.settings) and all(map(operator.is_, values, known.settings)):
            return
        # A list can change and stay the same object.
        known.settings = [] if any(isinstance(value, list) for value in values) else values
        groups = [
            {key: value for key, value in group.items() if key not in _NOT_SETTINGS and _is_plain(value)}
            for group in optimizer.param_groups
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

    def places(self, first: Known | None) -> dict[int, Place]:
        """Where each tensor is held, by its id."""
        found: dict[int, Place] = {}
        for known in self.by_claim(first):
            if (optimizer := known.optimizer()) is not None:
                for number, group in enumerate(optimizer.param_groups):
                    for position, tensor in enumerate(group["params"]):
                        found[id(tensor)] = Place(known, number, position, tensor)
        return found


def held_by(optimizer: Optimizer) -> list[Tensor]:
    return [tensor for group in optimizer.param_groups for tensor in group["params"]]


def _held_ids(optimizer: Optimizer) -> set[int]:
    return set(map(id, held_by(optimizer)))


def age_of_state(optimizer: Optimizer, known: Known) -> Tensor | float | None:
    """The steps that an optimizer's state has seen; None if it keeps no state."""
    for state in optimizer.state.values():
        if isinstance(own := state.get("step"), _NUMBERS):
            return own
        if any(item is not None for item in state.values()):
            return known.steps
    return None


def _is_plain(value: Any) -> bool:
    if value is None or isinstance(value, int):
        return True
    if isinstance(value, float):
        return math.isfinite(value)
    is_short = isinstance(value, tuple | list) and len(value) <= 4
    return is_short and all(isinstance(item, int | float) and math.isfinite(item) for item in value)
