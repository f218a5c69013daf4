"""Changes one sample of a batch, and then all the others, and looks at what changes with them.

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
from traintape._checks.result import CheckResult, shown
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
#: What each run changes: nothing, twice; the sample; and the others.
_RUNS = (None, None, True, False)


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

    def _change(self, tensor: Tensor, the_sample: bool) -> None:
        """Puts other samples' values in its place, since those are valid whatever they mean."""
        axis = _sample_axis(tensor, self.axis, self.size)
        if axis is None:
            return
        samples = tensor.movedim(axis, 0)
        unlike = [at for at in range(self.size) if not torch.equal(samples[at], samples[self.sample])]
        which = [self.sample] if the_sample else [at for at in range(self.size) if at != self.sample]
        if unlike:
            samples[which] = samples[unlike[0] if the_sample else self.sample].clone()
        elif tensor.is_floating_point() and self._is_uniform:
            samples[which] += torch.randn(samples[which].shape, generator=torch.Generator().manual_seed(0)).to(tensor)

    @property
    def _is_uniform(self) -> bool:
        tensors = [
            (tensor, _sample_axis(tensor, self.axis, self.size))
            for tensor in batch_tensors(self.arguments, self.input_mapping)
        ]
        return all(axis is None or bool((tensor == tensor.narrow(axis, 0, 1)).all()) for tensor, axis in tensors)

    def _run(self, change_the_sample: bool | None, watch: Callable[[str, Any, Any], None] | None) -> Any:
        with sandbox([self.model], self.arguments), torch.no_grad():
            arguments = _copy(self.arguments, self.input_mapping)
            if change_the_sample is not None:
                first, *others = batch_tensors(arguments, self.input_mapping)
                for tensor in [first, *(other for other in others if not _may_be_shared(other, first, self.size))]:
                    self._change(tensor, change_the_sample)
            ignore_the_batch(self.model)
            if watch is not None:
                watch_outputs(self.model, watch)
            output = self.model(*arguments[0], **arguments[1])
            return self.output_mapping(output) if self.output_mapping else output

    def outputs(self) -> dict[str, Comparison]:
        found = {name: Comparison(tensor) for name, tensor in named_tensors(self._run(None, None), "output")}
        for change in _RUNS[1:]:
            outputs = dict(named_tensors(self._run(change, None), "output"))
            for name in found.keys() & outputs.keys():
                found[name].add(outputs.pop(name))
        return {name: comparison for name, comparison in found.items() if comparison.is_complete}

    def _is_mixed(self, comparison: Comparison) -> bool:
        if not comparison.is_complete:
            return False
        with_sample, with_others = comparison.changes
        axes = [axis for axis, size in enumerate(with_sample.shape) if size == self.size]
        strays = [with_sample.count_nonzero() > with_sample.select(axis, self.sample).count_nonzero() for axis in axes]
        return bool((with_sample & with_others).any()) or (bool(strays) and all(strays))

    def _calls(self) -> list[_Call]:
        """The modules' calls, for as long as all runs make the same ones."""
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
        for change in _RUNS[1:]:
            seen = 0
            self._run(change, compare)
        return calls

    def first_mixer(self) -> tuple[str, str]:
        """The first module whose own code mixes, and where in it."""
        calls = self._calls()
        for call in calls:
            if any(map(self._is_mixed, call.inputs)):
                outer = call.name.rpartition(".")[0]
                called = {other.name for other in calls}
                while outer and outer not in called:
                    outer = outer.rpartition(".")[0]
                return outer, f"in the code of {shown(outer)}, just before module {call.name}"
            if any(map(self._is_mixed, call.outputs)):
                return call.name, f"in module {call.name}" if call.name else "in the model's own code"
        return "", "in the model"

    def judge(self, outputs: dict[str, Comparison]) -> CheckResult:
        rows: list[dict[str, str | float | None]] = []
        mixed, is_alive = [], False
        for name, comparison in outputs.items():
            by_sample = _by_sample(comparison.changes, self.axis, self.size, self.sample)
            if not by_sample:
                continue
            own, reaches_others, is_reached = (
                bool(by_sample[0][self.sample]),
                by_sample[0].sum() > by_sample[0][self.sample],
                by_sample[1][self.sample],
            )
            is_alive |= own or comparison.differs_with_sample
            mixed += [name] * bool(reaches_others or is_reached)
            answers = {"depends on its input": own, "depends on others": is_reached, "changes others": reaches_others}
            rows.append(
                {
                    f"sample {self.sample} of": name,
                    **{key: "yes" if answer else "no" for key, answer in answers.items()},
                }
            )
        if not rows:
            raise CannotCheck(
                f"no output has a part for each of the {self.size} samples; "
                "check a model that returns predictions, or pick them with output_mapping"
            )
        if mixed:
            module, place = self.first_mixer()
            return CheckResult(
                "check_batch_independence", rows, [shown(module)], [f"samples first mix {place}"], [module]
            )
        if (
            not is_alive
            and self._is_uniform
            and not any(map(torch.is_floating_point, batch_tensors(self.arguments, self.input_mapping)))
        ):
            raise CannotCheck("all samples of the batch are alike; give a batch whose samples differ")
        notes = [] if is_alive else [f"no output of sample {self.sample} depends on its input"]
        return CheckResult("check_batch_independence", rows, [] if is_alive else list(outputs), notes)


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


def _by_sample(changes: list[Tensor], usual: int, size: int, sample: int) -> list[Tensor]:
    """Whether each sample's part of an output changed, in both trials; nothing if it has no such parts.

    Positions may be folded into the first axis, and a recurrent state has its layers there."""
    shape = changes[0].shape
    if len(shape) == 2 and shape[0] != size and shape[0] % size == 0:
        folded = (size, -1) if usual == 0 else (-1, size, shape[1])
        changes = [flags.reshape(folded) for flags in changes]
    axes = sorted(
        (axis for axis, length in enumerate(changes[0].shape) if length == size), key=lambda axis: axis != usual
    )
    views = [[flags.movedim(axis, 0).reshape(size, -1).any(dim=1) for flags in changes] for axis in axes]
    return next(
        (view for view in views if view[0].sum() == view[0][sample] and not view[1][sample]), views[0] if views else []
    )


def set_up(model: Module, arguments: Arguments, axis: int, input_mapping: Mapper | None = None) -> Experiment:
    tensors = batch_tensors(arguments, input_mapping)
    if not tensors or tensors[0].dim() <= axis:
        raise CannotCheck(
            f"the inputs hold no tensor with an axis {axis}; for an object of your own class, give input_mapping"
        )
    if tensors[0].shape[axis] < 2:
        raise CannotCheck("the batch has one sample, so nothing can mix; give a batch of at least two")
    return Experiment(checkable(model), arguments, axis, tensors[0].shape[axis], input_mapping=input_mapping)
