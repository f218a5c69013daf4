"""Whether the samples of a batch are independent: for a unit test, and for the probe."""

from dataclasses import dataclass
from typing import Any

from torch.nn import Module

from traintape._checks.experiment import Mapper, batch_tensors, set_up
from traintape._checks.measurements import Changes, OutputChange, Trial, exceeds_tolerance, judge, mixes
from traintape._checks.result import CheckResult
from traintape._checks.sandbox import Arguments, CannotCheck, as_arguments, checkable


@dataclass(frozen=True)
class BatchAxes:
    """Which axes of a model's first input may be the batch axis."""

    candidates: list[int]
    #: Whether they have the batch size of the data loader.
    has_known_size: bool
    #: Whether the batch axis must be among them. Otherwise it is no fault if samples mix along all.
    is_among_them: bool


def batch_axes(model: Module, arguments: Arguments, batch_size: int | None) -> BatchAxes:
    tensors = batch_tensors(arguments, None)
    if not tensors:
        return BatchAxes([0], False, False)
    shape = tensors[0].shape
    if axes := [axis for axis, size in enumerate(shape[:2]) if size == batch_size]:
        return BatchAxes(axes, True, True)
    is_graph = any(
        other.shape == (shape[0],) * 2 or (other.dim(), len(other)) == (2, 2)
        for other in (*tensors[1:], *model.buffers())
        if other.dim()
    )
    # Floats keep their last axis for features.
    axes = [0, 1] if len(shape) > 1 + tensors[0].is_floating_point() and min(shape[:2]) > 1 else [0]
    return BatchAxes(axes, False, not is_graph and batch_size is None)


def measure(model: Module, arguments: Arguments, axes: BatchAxes, prefix: str) -> Changes:
    """For the probe, which is not told the batch axis. It tries each candidate until one keeps the samples apart."""
    tensors = batch_tensors(arguments, None)
    if not tensors:
        raise CannotCheck("the model's inputs are not tensors")
    shape = tensors[0].shape
    trials: list[Trial] = []
    if axes.has_known_size and shape[axes.candidates[0]] == 1:
        raise CannotCheck("the first batch has a single sample")
    for axis in axes.candidates:
        experiment = set_up(model, arguments, axis)
        experiment.prefix = prefix
        outputs = {name: own for name, own in experiment.outputs().items() if own.shape != (experiment.size,) * 2}
        if not axes.has_known_size and len(axes.candidates) > 1:
            # An output that has lost this axis shows that it was not the batch axis.
            outputs = {
                name: own
                for name, own in outputs.items()
                if own.shape[0] in (shape[axis], shape[0] * shape[1]) or own.shape[:2] == shape[:2]
            }
        elif trials and shape[0] != shape[1]:
            # Only a slice tells the two axes of a square batch apart.
            outputs = {name: own for name, own in outputs.items() if experiment.size in own.shape}
        if outputs:
            trials.append(experiment.measure(outputs))
            if not mixes(trials[-1]["outputs"]):
                break
    if not trials:
        raise CannotCheck("the model returns nothing that has a part for each sample")
    return {"model": prefix, "trials": trials, "may_lack_batch_axis": not axes.is_among_them}


def _row(output: OutputChange, sample: int) -> dict[str, str | float | None]:
    answers = {
        "depends on its input": output["own"] > 0,
        "depends on others": exceeds_tolerance(output, output["from_others"]),
        "changes others": exceeds_tolerance(output, output["to_others"]),
    }
    return {
        f"output (sample {sample})": output["name"],
        **{key: "yes" if answer else "no" for key, answer in answers.items()},
    }


def check_batch_independence(
    model: Module,
    inputs: Any,
    input_mapping: Mapper | None = None,
    output_mapping: Mapper | None = None,
    sample_idx: int = 0,
    *,
    batch_dim: int = 0,
) -> CheckResult:
    """Checks that one sample's output depends on that sample's input and on no other's, and that
    its input changes no other's output. Batch norm layers are in eval mode meanwhile.

    Args:
        model: The module to call.
        inputs: A batch of at least two samples: a tensor, or a tuple or dict of the arguments of
            `forward`, nested as it needs.
        input_mapping: Given `inputs`, returns the tensors in it that hold samples. Needed for
            objects of your own class.
        output_mapping: Likewise for what the model returns.
        sample_idx: The sample to look at.
        batch_dim: The axis of the inputs that runs over samples: 1 for a sequence-first model.

    Example:
        traintape.check_batch_independence(model, images).assert_passed()
    """
    experiment = set_up(model, as_arguments(checkable(model), inputs), batch_dim, input_mapping)
    if not -experiment.size <= sample_idx < experiment.size:
        raise IndexError(
            f"sample_idx={sample_idx} is outside the batch of {experiment.size}; use 0 to {experiment.size - 1}"
        )
    experiment.sample, experiment.output_mapping = sample_idx % experiment.size, output_mapping
    trial = experiment.measure(experiment.outputs())
    rows = [_row(output, experiment.sample) for output in trial["outputs"]]
    culprits, notes = judge({"changes": {"model": "", "trials": [trial], "may_lack_batch_axis": False}})
    return CheckResult("check_batch_independence", rows, culprits, notes)
