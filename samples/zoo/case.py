"""What a case is, and the decorators that enter one in the zoo."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from zoo.loop import Record, Run

SEEDS = {"tuning": (0, 1, 2), "held-out": (6, 7, 8)}

Change = Callable[[Run], None]
Program = TypeVar("Program", bound=Callable[[Record], None])


@dataclass(frozen=True)
class Case:
    name: str  # Such as "lr-too-high.adam-at-one.mlp-adam"; unique within its family.
    family: str
    run: Callable[[Record], None]
    expects: tuple[str, ...] = ()  # The root causes; empty for a healthy run.
    resembles: tuple[str, ...] = ()  # The rules that a healthy run tempts.
    onset: int | None = None  # The step at which a fault begins, if that is in mid-run.
    quick: bool = False
    ranks: int = 1
    downloads: bool = False


CASES: list[Case] = []


def fault(expects: str, on: str, held_out: str | None = None, **fields: Any) -> Callable[[Change], Change]:
    """Enters a change that breaks the baseline.

    Args:
        expects: The root causes' rules, with spaces between them.
        on: The baselines to change, such as "mlp cnn-sgd". The optimizer is Adam unless named.
        held_out: The held-out family's baselines, where they are others.
        fields: More of `Case`. `quick` applies to the first baseline of the tuning family.
    """
    return _enter("+".join(expects.split()), on, held_out, expects=tuple(expects.split()), **fields)


def healthy(resembles: str, on: str, held_out: str | None = None, **fields: Any) -> Callable[[Change], Change]:
    """Like `fault`, for a change that does no harm although it looks like these rules' faults."""
    return _enter("healthy", on, held_out, resembles=tuple(resembles.split()), **fields)


def program(resembles: str = "", expects: str = "", quick: bool = False, **fields: Any) -> Callable[[Program], Program]:
    """Enters a program with a loop of its own in both families, which differ only by their seeds.

    It is healthy unless it `expects` a rule.
    """

    def enter(run: Program) -> Program:
        name, rules = f"{expects or 'healthy'}.{_slug(run)}", (tuple(expects.split()), tuple(resembles.split()))
        CASES.extend(Case(name, family, run, *rules, None, quick and family == "tuning", **fields) for family in SEEDS)
        return run

    return enter


def _enter(group: str, on: str, held_out: str | None, quick: bool = False, **fields: Any) -> Callable[[Change], Change]:
    def enter(change: Change) -> Change:
        for family, baselines in (("tuning", on), ("held-out", held_out or on)):
            for index, baseline in enumerate(baselines.split()):
                architecture, _, optimizer = baseline.partition("-")
                optimizer = optimizer or "adam"
                name = f"{group}.{_slug(change)}.{architecture}-{optimizer}"
                run = partial(_apply, change, family, architecture, optimizer)
                CASES.append(Case(name, family, run, quick=quick and family == "tuning" and index == 0, **fields))
        return change

    return enter


def _apply(change: Change, family: str, architecture: str, optimizer: str, record: Record) -> None:
    change(Run(record, family, architecture, optimizer))


def _slug(function: Callable[..., None]) -> str:
    return function.__name__.replace("_", "-")
