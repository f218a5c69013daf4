"""The options of a recording, checked before anything is touched."""

import dataclasses
import difflib
import operator
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypedDict

from traintape import _native

Logger = Callable[[dict[str, float], int], object]
Every = int | Literal["auto"]
OnNonFinite = Literal["stop", "dump"]
_LEAST_SIZE = 100_000


class OptionValues(TypedDict, total=False):
    """The keyword arguments of `record` and `start`."""

    every: Every
    include: str | Sequence[str] | None
    exclude: str | Sequence[str] | None
    updates: bool
    strict: bool
    probe: bool
    max_size: int | float | str
    logger: Logger | None
    on_non_finite: OnNonFinite | None
    run_id: str | None
    start_step: int


@dataclasses.dataclass
class Options:
    every: Every = 1
    include: Sequence[str] = ()
    exclude: Sequence[str] = ()
    updates: bool = True
    strict: bool = False
    probe: bool = False
    max_size: int = 2 * 10**9
    logger: Logger | None = None
    on_non_finite: OnNonFinite | None = None
    run_id: str | None = None
    start_step: int = 0

    @classmethod
    def checked(cls, values: Mapping[str, Any]) -> "Options":
        known = [field.name for field in dataclasses.fields(cls)]
        for name in values.keys() - known:
            nearest = difflib.get_close_matches(name, known, n=1)
            advice = f"did you mean {nearest[0]!r}?" if nearest else f"the options are {', '.join(known)}"
            raise TypeError(f"traintape has no option {name!r}; {advice}")
        options = cls(**values)
        if options.every != "auto":
            options.every = _whole_number("every", options.every, least=1, otherwise=", or 'auto'")
        options.start_step = _whole_number("start_step", options.start_step, least=0)
        options.max_size = _size(options.max_size)
        options.include = _globs("include", options.include)
        options.exclude = _globs("exclude", options.exclude)
        options.updates = bool(options.updates)
        options.run_id = None if options.run_id is None else str(options.run_id)
        if options.logger is not None and not callable(options.logger):
            raise TypeError(f"logger={options.logger!r} cannot be called; give a function that takes (values, step)")
        if options.on_non_finite not in (None, "stop", "dump"):
            raise ValueError(f"on_non_finite={options.on_non_finite!r} is unknown; use 'stop', 'dump' or None")
        return options

    def for_core(self) -> dict[str, Any]:
        shared = {
            name: getattr(self, name) for name in ("every", "include", "exclude", "updates", "max_size", "start_step")
        }
        has_outcomes = self.logger is not None or self.on_non_finite is not None
        return shared | {"outcomes": has_outcomes, "close_on_signals": True}


def _whole_number(name: str, value: Any, least: int, otherwise: str = "") -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name}={value!r} is not an integer; use an integer of at least {least}{otherwise}") from None
    if number < least:
        raise ValueError(f"{name}={value!r} is too small; use an integer of at least {least}")
    return number


def _size(value: Any) -> int:
    size = _native.parse_size(str(value).strip())
    if size is None:
        raise ValueError(f"max_size={value!r} is not a size; give a number of bytes, or a string such as '500MB'")
    if size < _LEAST_SIZE:
        raise ValueError(f"max_size={value!r} is too small to hold one step; use at least '100kB'")
    return min(size, sys.maxsize)


def _globs(name: str, value: Any) -> list[str]:
    globs = [] if value is None else [value] if isinstance(value, str) else value
    if not isinstance(globs, list | tuple | set) or not all(isinstance(glob, str) for glob in globs):
        raise TypeError(
            f"{name}={value!r} is not a glob pattern for names; use a string such as 'encoder.*', or a list of them"
        )
    return list(globs)
