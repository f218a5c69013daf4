"""Replaces one sample of a batch, and then all the others, and measures what changes with them.

That needs no gradient, so it works for token ids.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from traintape._checks.comparison import Comparison
from traintape._checks.measurements import CallChange, OutputChange, TensorChange, Trial, mixes
from traintape._checks.sandbox import (
    Arguments,
    CannotCheck,
    checkable,
    ignore_the_batch,
    sandbox,
    watch_outputs,
)
from traintape._inspect.nested import named_tensors, replaced, tensors_in

Mapper = Callable[[Any], Any]
#: What each pass replaces: nothing, twice; the sample; and the other samples.
_PASSES = (None, None, True, False)


@dataclass
class _Call:
    name: str
    inputs: list[Comparison]
    outputs: list[Comparison]


@dataclass
class Experiment:
    model: Module
    arguments: Arguments
    #: The axis of the inputs that runs over samples, and its size.
    axis: int
    size: int
    sample: int = 0
    input_mapping: Mapper | None = None
    output_mapping: Mapper | None = None
    #: The model's own name in the trace.
    prefix: str = ""

    def _change(self, tensor: Tensor, the_sample: bool) -> None:
        """Puts other samples' values in its place, since those are valid whatever they mean."""
        axis = _sample_axis(tensor, self.axis, self.size)
        if axis is None:
            return
        samples = tensor.movedim(axis, 0)
        different = [at for at in range(self.size) if not torch.equal(samples[at], samples[self.sample])]
        which = [self.sample] if the_sample else [at for at in range(self.size) if at != self.sample]
        if different:
            samples[which] = samples[different[0] if the_sample else self.sample].clone()
        elif tensor.is_floating_point() and self._is_uniform:
            samples[which] += torch.randn(samples[which].shape, generator=torch.Generator().manual_seed(0)).to(tensor)

    @property
    def _is_uniform(self) -> bool:
        tensors = [
            (tensor, _sample_axis(tensor, self.axis, self.size))
            for tensor in batch_tensors(self.arguments, self.input_mapping)
        ]
        return all(axis is None or bool((tensor == tensor.narrow(axis, 0, 1)).all()) for tensor, axis in tensors)

    @property
    def _has_nothing_to_replace(self) -> bool:
        """Identical samples of floats get noise added, but no other integer is known to be valid."""
        return self._is_uniform and not any(
            map(torch.is_floating_point, batch_tensors(self.arguments, self.input_mapping))
        )

    def _run(self, change_the_sample: bool | None, watch: Callable[[str, Any, Any], None] | None) -> Any:
        with sandbox([self.model], self.arguments), torch.no_grad():
            arguments = _copy(self.arguments, self.input_mapping)
            if change_the_sample is not None:
                first, *others = batch_tensors(arguments, self.input_mapping)
                for tensor in [first, *(other for other in others if not _may_be_shared(other, first, self.size))]:
                    self._change(tensor, change_the_sample)
            ignore_the_batch(self.model)
            if watch is not None:
                watch_outputs(self.model, self.prefix, watch)
            output = self.model(*arguments[0], **arguments[1])
            return self.output_mapping(output) if self.output_mapping else output

    def outputs(self) -> dict[str, Comparison]:
        found = {name: Comparison(tensor) for name, tensor in named_tensors(self._run(None, None), "output")}
        for change in _PASSES[1:]:
            outputs = dict(named_tensors(self._run(change, None), "output"))
            for name in found.keys() & outputs.keys():
                found[name].add(outputs.pop(name))
        return {name: comparison for name, comparison in found.items() if comparison.is_complete}

    def _mixing(self, comparisons: list[Comparison]) -> list[TensorChange]:
        """For tensors inside the model, where any axis that is as long as the batch may be the batch axis."""
        measured: list[TensorChange] = []
        for comparison in (own for own in comparisons if own.is_complete):
            with_sample, with_others = comparison.changes
            axes = [axis for axis, size in enumerate(comparison.shape) if size == self.size]
            outside = min((self._own_and_others(with_sample, axis)[1] for axis in axes), default=0.0)
            if mixing := max(float(torch.minimum(with_sample, with_others).max()), outside):
                measured.append({"dtype": comparison.dtype, "noise": comparison.noise, "mixing": mixing})
        return measured

    def _own_and_others(self, changes: Tensor, axis: int) -> tuple[float, float]:
        """The largest change in the sample's part along an axis, and in the other samples' parts."""
        by_sample: list[float] = changes.movedim(axis, 0).reshape(self.size, -1).amax(dim=1).tolist()
        return by_sample.pop(self.sample), max(by_sample)

    def _output_change(self, name: str, comparison: Comparison) -> OutputChange | None:
        """Along the axis that keeps the samples apart best; `None` if no axis has a part for each sample.

        Positions may be folded into the first axis, and a recurrent state has its layers there."""
        shape, (with_sample, with_others) = comparison.shape, comparison.changes
        if len(shape) == 2 and shape[0] != self.size and shape[0] % self.size == 0:
            unfolded = (self.size, -1) if self.axis == 0 else (-1, self.size, shape[1])
            with_sample, with_others = with_sample.reshape(unfolded), with_others.reshape(unfolded)

        def along(axis: int) -> OutputChange:
            own, to_others = self._own_and_others(with_sample, axis)
            from_others, _ = self._own_and_others(with_others, axis)
            return OutputChange(
                name=name,
                dtype=comparison.dtype,
                noise=comparison.noise,
                own=own,
                to_others=to_others,
                from_others=from_others,
            )

        axes = [axis for axis, size in enumerate(with_sample.shape) if size == self.size]
        candidates = map(along, sorted(axes, key=lambda axis: axis != self.axis))
        return min(candidates, key=lambda change: max(change["to_others"], change["from_others"]), default=None)

    def _calls(self) -> list[_Call]:
        """The modules' calls, for as long as all passes make the same ones."""
        calls: list[_Call] = []
        seen = 0

        def begin(name: str, *sides: Any) -> None:
            calls.append(_Call(name, *([Comparison(tensor) for tensor in tensors_in(side)] for side in sides)))

        def compare(name: str, inputs: Any, output: Any) -> None:
            nonlocal seen
            if seen < len(calls) and calls[seen].name == name:
                for known, side in ((calls[seen].inputs, inputs), (calls[seen].outputs, output)):
                    for comparison, tensor in zip(known, tensors_in(side), strict=False):
                        comparison.add(tensor)
            else:
                del calls[seen:]
            seen += 1

        self._run(None, begin)
        for change in _PASSES[1:]:
            seen = 0
            self._run(change, compare)
        return calls

    def measure(self, outputs: dict[str, Comparison]) -> Trial:
        changes = [change for name, own in outputs.items() if (change := self._output_change(name, own))]
        if not changes:
            raise CannotCheck(
                f"no output has a part for each of the {self.size} samples; "
                "check a model that returns predictions, or pick them with output_mapping"
            )
        calls: list[CallChange] = []
        if mixes(changes):
            calls = [
                {"module": call.name, "inputs": self._mixing(call.inputs), "outputs": self._mixing(call.outputs)}
                for call in self._calls()
            ]
        elif not any(change["own"] for change in changes) and self._has_nothing_to_replace:
            raise CannotCheck("all samples of the batch are identical; give a batch whose samples differ")
        return {"axis": self.axis, "sample": self.sample, "outputs": changes, "calls": calls}


def batch_tensors(arguments: Arguments, mapping: Mapper | None) -> list[Tensor]:
    args, kwargs = arguments
    found = tensors_in(arguments if mapping is None else mapping(kwargs or (args[0] if len(args) == 1 else args)))
    return [tensor for tensor in found if tensor.dim() and tensor.layout == torch.strided and not tensor.is_nested]


def _copy(arguments: Arguments, mapping: Mapper | None) -> Arguments:
    twin: Arguments = replaced(arguments, lambda tensor: tensor.detach().clone())
    # Only a deep copy reaches into an object of the user's own class.
    return twin if mapping is None else copy.deepcopy(twin)


def _may_be_shared(tensor: Tensor, first: Tensor, size: int) -> bool:
    """True of a mask or of positions for all samples, when sequences are as long as the batch is large."""
    return list(first.shape).count(size) > 1 and (
        tensor.shape != first.shape[: tensor.dim()]
        or tensor.dim() == 1
        or tensor.dtype == torch.bool
        or not tensor.isfinite().all()
    )


def _sample_axis(tensor: Tensor, usual: int, size: int) -> int | None:
    axes = [axis for axis, length in enumerate(tensor.shape) if length == size]
    return usual if usual in axes else axes[0] if axes else None


def set_up(model: Module, arguments: Arguments, axis: int, input_mapping: Mapper | None = None) -> Experiment:
    tensors = batch_tensors(arguments, input_mapping)
    if not tensors or tensors[0].dim() <= axis:
        raise CannotCheck(
            f"the inputs hold no tensor with an axis {axis}; for an object of your own class, give input_mapping"
        )
    if tensors[0].shape[axis] < 2:
        raise CannotCheck("the batch has one sample, so nothing can mix; give a batch of at least two")
    return Experiment(checkable(model), arguments, axis, tensors[0].shape[axis], input_mapping=input_mapping)
