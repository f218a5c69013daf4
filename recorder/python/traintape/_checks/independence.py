"""Whether the samples of a batch stay apart: for a unit test, and for the probe."""

from dataclasses import dataclass
from typing import Any

from torch.nn import Module

from traintape._checks.experiment import Mapper, batch_tensors, set_up
from traintape._checks.result import CheckResult
from traintape._checks.sandbox import Arguments, CannotCheck, as_arguments, checkable


@dataclass(frozen=True)
class SampleAxes:
    """Which axes of a model's first input may run over samples."""

    axes: list[int]
    #: Whether their size is the one that the loader tells.
    is_known: bool
    #: Whether it proves a fault that all of them mix.
    is_decisive: bool


def sample_axes(model: Module, arguments: Arguments, batch_size: int | None) -> SampleAxes:
    tensors = batch_tensors(arguments, None)
    if not tensors:
        return SampleAxes([0], False, False)
    shape = tensors[0].shape
    if axes := [axis for axis, size in enumerate(shape[:2]) if size == batch_size]:
        return SampleAxes(axes, True, True)
    is_graph = any(
        other.shape == (shape[0],) * 2 or (other.dim(), len(other)) == (2, 2)
        for other in (*tensors[1:], *model.buffers())
        if other.dim()
    )
    # Floats keep their last axis for features.
    axes = [0, 1] if len(shape) > 1 + tensors[0].is_floating_point() and min(shape[:2]) > 1 else [0]
    return SampleAxes(axes, False, not is_graph and batch_size is None)


def probe(model: Module, arguments: Arguments, samples: SampleAxes) -> CheckResult:
    """Nobody says which axis holds the samples, so it fails only where that is plain."""
    tensors = batch_tensors(arguments, None)
    if not tensors:
        raise CannotCheck("the model's inputs are not tensors")
    shape = tensors[0].shape
    mixed: list[CheckResult] = []
    if samples.is_known and shape[samples.axes[0]] == 1:
        raise CannotCheck("the first batch has a single sample")
    for axis in samples.axes:
        experiment = set_up(model, arguments, axis)
        outputs = {name: own for name, own in experiment.outputs().items() if own.shape != (experiment.size,) * 2}
        if not samples.is_known and len(samples.axes) > 1:
            # An output that has lost this axis shows that it was no axis of samples.
            outputs = {
                name: own
                for name, own in outputs.items()
                if own.shape[0] in (shape[axis], shape[0] * shape[1]) or own.shape[:2] == shape[:2]
            }
        elif mixed and shape[0] != shape[1]:
            # Only a slice tells the two axes of a square batch apart.
            outputs = {name: own for name, own in outputs.items() if experiment.size in own.shape}
        if outputs:
            result = experiment.judge(outputs)
            if not result._modules:
                return CheckResult("check_batch_independence", result.rows, [], result.notes)
            mixed.append(result)
    if not mixed:
        raise CannotCheck("the model returns nothing that has a part for each sample")
    if not samples.is_decisive:
        raise CannotCheck("no axis of the model's input is known to hold samples")
    return mixed[0]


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
    """
    experiment = set_up(model, as_arguments(checkable(model), inputs), batch_dim, input_mapping)
    if not -experiment.size <= sample_idx < experiment.size:
        raise IndexError(
            f"sample_idx={sample_idx} is outside the batch of {experiment.size}; use 0 to {experiment.size - 1}"
        )
    experiment.sample, experiment.output_mapping = sample_idx % experiment.size, output_mapping
    return experiment.judge(experiment.outputs())
