"""Changes to the baseline loop, by group of rules. Each rule's faults stand next to its healthy look-alikes."""

from zoo.cases import (
    baselines,
    batches,
    endings,
    flow,
    handling,
    losses,
    model,
    numbers,
    outputs,
    pairs,
    ranks,
    scales,
    targets,
    tokens,
    trends,
    updates,
)

__all__ = [
    "baselines",
    "batches",
    "endings",
    "flow",
    "handling",
    "losses",
    "model",
    "numbers",
    "outputs",
    "pairs",
    "ranks",
    "scales",
    "targets",
    "tokens",
    "trends",
    "updates",
]
