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

from traintape._checks.result import CheckResult, shown
from traintape._checks.sandbox import (
    Arguments,
    CannotCheck,
    checkable,
    ignore_the_batch,
    sandbox,
    watch_outputs,
)
from traintape._nested import named_tensors, replaced, tensors_in

Mapper = Callable[[Any], Any]
#: A tensor as it is; again; with the sample changed; and with the others changed.
Four = tuple[Tensor, ...]


def _changes(runs: Four) -> tuple[Tensor, Tensor]:
    """The elements that changed with the sample, and those that changed with the others."""
    rounding = (
        torch.finfo(runs[0].dtype).eps * (64 if runs[0].element_size() > 2 else 4) if runs[0].is_floating_point() else 0
    )
    base, again, *changed = (run.detach().cpu().double().nan_to_num(0, 0, 0) for run in runs)
    tolerance = max(4 * (base - again).abs().max(), rounding * base.abs().max())
    with_sample, with_others = ((run - base).abs() > tolerance for run in changed)
    return with_sample, with_others


def _copies(value: Any) -> list[Tensor]:
    return [tensor.detach().to("cpu", copy=True) for tensor in tensors_in(value)]


def _are_comparable(runs: Four) -> bool:
    return (
        all(run.layout == torch.strided and not run.is_nested and run.shape == runs[0].shape for run in runs)
        and runs[0].numel() > 1
    )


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
        with sandbox([self.model]), torch.no_grad():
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

    def outputs(self) -> dict[str, Four]:
        runs = [dict(named_tensors(self._run(change, None), "output")) for change in (None, None, True, False)]
        found = {name: tuple(run[name] for run in runs) for name in runs[0] if all(name in run for run in runs)}
        return {name: four for name, four in found.items() if _are_comparable(four)}

    def _is_mixed(self, runs: Four) -> bool:
        if not _are_comparable(runs):
            return False
        with_sample, with_others = _changes(runs)
        axes = [axis for axis, size in enumerate(with_sample.shape) if size == self.size]
        strays = [with_sample.sum() > with_sample.select(axis, self.sample).sum() for axis in axes]
        return bool((with_sample & with_others).any()) or (bool(strays) and all(strays))

    def first_mixer(self) -> tuple[str, str]:
        """The first module whose own code mixes, and where in it."""
        calls: list[list[tuple[str, list[Tensor], list[Tensor]]]] = []
        for change in (None, None, True, False):
            calls.append([])
            self._run(change, lambda name, inputs, output: calls[-1].append((name, _copies(inputs), _copies(output))))
        for call in zip(*calls, strict=False):
            names, inputs, outputs = zip(*call, strict=True)
            if len(set(names)) > 1:
                break
            if any(map(self._is_mixed, zip(*inputs, strict=False))):
                outer = names[0].rpartition(".")[0]
                called = {name for name, _, _ in calls[0]}
                while outer and outer not in called:
                    outer = outer.rpartition(".")[0]
                return outer, f"in the code of {shown(outer)}, just before module {names[0]}"
            if any(map(self._is_mixed, zip(*outputs, strict=False))):
                return names[0], f"in module {names[0]}" if names[0] else "in the model's own code"
        return "", "in the model"

    def judge(self, outputs: dict[str, Four]) -> CheckResult:
        rows: list[dict[str, str | float | None]] = []
        mixed, is_alive = [], False
        for name, runs in outputs.items():
            by_sample = _by_sample(_changes(runs), self.axis, self.size, self.sample)
            if not by_sample:
                continue
            own, reaches_others, is_reached = (
                bool(by_sample[0][self.sample]),
                by_sample[0].sum() > by_sample[0][self.sample],
                by_sample[1][self.sample],
            )
            is_alive |= own or not torch.equal(runs[0], runs[2])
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


def _by_sample(changes: tuple[Tensor, Tensor], usual: int, size: int, sample: int) -> list[Tensor]:
    """Whether each sample's part of an output changed, in both trials; nothing if it has no such parts.

    Positions may be folded into the first axis, and a recurrent state has its layers there."""
    shape = changes[0].shape
    if len(shape) == 2 and shape[0] != size and shape[0] % size == 0:
        folded = (size, -1) if usual == 0 else (-1, size, shape[1])
        changes = changes[0].reshape(folded), changes[1].reshape(folded)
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
