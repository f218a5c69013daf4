"""What the checks measure, in the form of a `probe` row's detail. `schemas/src/probe.rs` explains each field.

The thresholds are the core's, which tch and the analyzer use too.
"""

import json
import math
from collections.abc import Mapping
from typing import Any, TypedDict

from traintape import _native


class OutputChange(TypedDict):
    name: str
    dtype: str
    noise: float
    own: float
    to_others: float
    from_others: float


class TensorChange(TypedDict):
    dtype: str
    noise: float
    mixing: float


class CallChange(TypedDict):
    module: str
    inputs: list[TensorChange]
    outputs: list[TensorChange]


class Trial(TypedDict):
    axis: int
    sample: int
    outputs: list[OutputChange]
    calls: list[CallChange]


class Changes(TypedDict):
    model: str
    trials: list[Trial]
    may_lack_batch_axis: bool


class TensorGradient(TypedDict):
    name: str
    norm: float | None


class ModuleGradient(TensorGradient):
    is_trainable: bool
    parameters_norm: float | None


class Gradients(TypedDict):
    tensors: list[TensorGradient]
    modules: list[ModuleGradient]


class Detail(TypedDict, total=False):
    """It has one of these keys. `notes` says why a check could not run."""

    without_gradient: list[str]
    gradients: Gradients
    changes: Changes
    notes: list[str]


def _with_non_finite_as_text(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _with_non_finite_as_text(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_non_finite_as_text(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def to_json(detail: Detail) -> str:
    return json.dumps(_with_non_finite_as_text(detail))


def judge(detail: Detail) -> tuple[list[str], list[str]]:
    """The culprits and the notes."""
    return _native.judge_check(to_json(detail))


def exceeds_tolerance(output: OutputChange, change: float) -> bool:
    return _native.exceeds_tolerance(change, output["dtype"], output["noise"])


def mixes(outputs: list[OutputChange]) -> bool:
    return any(exceeds_tolerance(output, max(output["to_others"], output["from_others"])) for output in outputs)
