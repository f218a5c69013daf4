"""The numbers that a library logs, and whether the trace and the report have the same."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

# Libraries add up in float32, and in another order.
TOLERANCE = 2e-3
# Sums of half-precision numbers have three digits.
HALF_TOLERANCE = 2e-2


@dataclass
class Logs:
    #: Each is a list of (step, value).
    loss: list[tuple[int, float]] = field(default_factory=list)
    gradient_norm: list[tuple[int, float]] = field(default_factory=list)
    learning_rate: list[tuple[int, float]] = field(default_factory=list)
    evaluation_losses: list[float] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)


def _by_step(trace: Path) -> tuple[dict[str, dict[int, float]], bool]:
    """The recorder's own measurements, never its copies of logged values; and whether any weight has 16 bits."""
    import polars as pl  # Here, since the training scripts import this file.

    rows = pl.read_parquet(trace, columns=["step", "kind", "name", "value", "detail"])

    def values(kind: str, name: str, of_step: pl.Expr) -> dict[int, float]:
        return dict(rows.filter(kind=kind, name=name).group_by("step").agg(of_step).iter_rows())

    measured = {
        "loss": values("scalar", "loss", pl.col("value").first()),
        "gradient_norm": values("signal", "grad_after", pl.col("value").last()),
        "learning_rate": values("scalar", "lr", pl.col("value").first()),
    }
    return measured, bool(rows.filter(kind="tensor")["detail"].str.contains("float16").any())


def disagreements(logs: Logs, trace: Path, summary: dict[str, Any]) -> Iterator[str]:
    """A line for each kind of number that is not the library's. `summary` is the report's `run`."""
    measured, is_half = _by_step(trace)

    def agree(ours: float | None, theirs: float) -> bool:
        if not math.isfinite(theirs):
            return ours is None or not math.isfinite(ours)
        tolerance = HALF_TOLERANCE if is_half else TOLERANCE
        return ours is not None and math.isclose(ours, theirs, rel_tol=tolerance, abs_tol=1e-6)

    for name, ours in measured.items():
        if wrong := [(step, theirs) for step, theirs in getattr(logs, name) if not agree(ours.get(step), theirs)]:
            step, theirs = wrong[0]
            yield f"{name} differs at {len(wrong)} steps; at step {step} it is {ours.get(step)}, not {theirs}"
    if losses := logs.evaluation_losses:
        ends = [(curve["first"], curve["last"]) for curve in summary["evaluations"]]
        if not any(agree(first, losses[0]) and agree(last, losses[-1]) for first, last in ends):
            yield f"the evaluation loss goes from {losses[0]} to {losses[-1]}, and the report has {ends}"
    if rewards := logs.rewards:
        ranges = [(curve["lowest"], curve["highest"]) for curve in summary["rewards"]]
        if not any(agree(lowest, min(rewards)) and agree(highest, max(rewards)) for lowest, highest in ranges):
            yield f"the reward lies between {min(rewards)} and {max(rewards)}, and the report has {ranges}"
