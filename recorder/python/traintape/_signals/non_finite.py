"""What `on_non_finite` does at the first NaN or Inf that does harm: it stops training, or saves the batch."""

from pathlib import Path
from typing import Any

import torch

from traintape import _torch
from traintape._errors import NonFiniteError
from traintape._inspect.nested import replaced
from traintape._measure.backends import generator_states
from traintape._measure.tensors import unexpanded
from traintape._native import Pass
from traintape._runtime import endings
from traintape._runtime.context import Context
from traintape._runtime.events import BatchContentsMatched, InputsSeen, LossComputed, RecordingEnding, StepMeasured
from traintape._runtime.observers import Subscriber, on
from traintape._runtime.options import Options

# Bounds what is kept where passes with gradients never lead to a step.
_MOST_KEPT = 256


def _harm(event: StepMeasured) -> str:
    return f"a NaN or Inf reached {event.harm} at step {event.number}"


class StopAtNonFinite(Subscriber):
    @classmethod
    def is_wanted(cls, options: Options) -> bool:
        return options.on_non_finite == "stop"

    @on(StepMeasured)
    def _stop(self, event: StepMeasured) -> None:
        if event.harm is not None:
            self.listen(StepMeasured, False)
            raise NonFiniteError(f"{_harm(event)}; run `analyze {self.core.path}` to see where it first appeared")

    @on(RecordingEnding)
    def _let_the_recording_end(self, _: RecordingEnding) -> None:
        self.listen(StepMeasured, False)


class DumpAtNonFinite(Subscriber):
    """Keeps a copy of each pass's batch until its step is known to be finite."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        #: By each pass's number.
        self._kept: dict[int, dict[str, Any]] = {}

    @classmethod
    def is_wanted(cls, options: Options) -> bool:
        return options.on_non_finite == "dump"

    @on(InputsSeen)
    def _keep_inputs(self, event: InputsSeen) -> None:
        self._keep(event.pass_, "inputs", event.keywords or event.inputs)

    @on(BatchContentsMatched)
    def _keep_batch(self, event: BatchContentsMatched) -> None:
        self._keep(event.pass_, "batch", event.batch)

    @on(LossComputed)
    def _keep_targets(self, event: LossComputed) -> None:
        self._keep(event.pass_, "targets", event.target)

    def _keep(self, pass_: Pass, name: str, part: Any) -> None:
        if not torch.is_grad_enabled():
            return
        if len(self._kept) >= _MOST_KEPT:
            del self._kept[min(self._kept)]
        with _torch.unobserved():
            kept = self._kept.setdefault(pass_.id, {"generators": generator_states(self.context.parameters.devices)})
            if part is not None and name not in kept:
                kept[name] = replaced(part, _copy)

    @on(StepMeasured)
    def _dump_or_forget(self, event: StepMeasured) -> None:
        if event.harm is None:
            last = max(event.training_passes, default=-1)
            self._kept = {number: kept for number, kept in self._kept.items() if number > last}
            return
        for kind in (InputsSeen, BatchContentsMatched, LossComputed, StepMeasured):
            self.listen(kind, False)
        passes, self._kept = [self._kept[number] for number in event.training_passes if number in self._kept], {}
        with _unused_path(self.core.path or Path("trace")).open("xb") as file:
            torch.save({"step": event.number, "passes": replaced(passes, torch.Tensor.cpu)}, file)
        endings.say(f"traintape: {_harm(event)}; the batch and the random generators' state are saved in {file.name}")


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    distinct = unexpanded(tensor)
    return tensor.detach().clone() if distinct is tensor else distinct.detach().clone().expand(tensor.shape)


def _unused_path(trace: Path) -> Path:
    path, number = trace.with_suffix(".dump.pt"), 0
    while path.exists():
        number += 1
        path = trace.with_suffix(f".dump.{number}.pt")
    return path
