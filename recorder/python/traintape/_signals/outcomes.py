"""Acts on finished steps: hands them to the user's logger, and stops or dumps at a NaN or Inf.

On a device, a step's numbers come a step or more late, and so does all of this.
"""

from pathlib import Path
from typing import Any

import torch

from traintape import _torch
from traintape._errors import NonFiniteError
from traintape._inspect.nested import replaced
from traintape._integrations.mirror import unmirrored
from traintape._measure.tensors import unexpanded
from traintape._native import Pass
from traintape._runtime import endings
from traintape._runtime.context import Context
from traintape._signals.generators import generator_states

# Bounds what is kept where passes with gradients never lead to a step.
_MOST_KEPT = 256


class Outcomes:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._action = context.options.on_non_finite
        self._unreported: dict[int, dict[str, float]] = {}
        self._kept: dict[int, dict[str, Any]] = {}
        self.is_closing = False

    @property
    def dumps(self) -> bool:
        return self._action == "dump"

    def keep(self, pass_: Pass, **parts: Any) -> None:
        """Copies parts of a pass's batch, until its step is known to be sound."""
        if not self.dumps or not torch.is_grad_enabled():
            return
        if len(self._kept) >= _MOST_KEPT:
            del self._kept[min(self._kept)]
        with _torch.unobserved():
            kept = self._kept.setdefault(pass_.id, {"generators": generator_states()})
            for name, part in parts.items():
                if part is not None and name not in kept:
                    kept[name] = replaced(part, _copy)

    def collect(self) -> None:
        for step, passes, values, harm in self._context.core.take_outcomes():
            if self._context.options.logger is not None:
                self._unreported.setdefault(step, {}).update(values)
            if harm is not None and self._action is not None:
                self._act(step, passes, harm)
            last = max(passes, default=-1)
            self._kept = {number: kept for number, kept in self._kept.items() if number > last}

    def report(self) -> None:
        """Apart from `collect`, since several optimizers may share a step."""
        logger = self._context.options.logger
        while self._unreported and logger is not None:
            step = min(self._unreported)
            with unmirrored(), _torch.with_overrides():
                logger(self._unreported.pop(step), step)

    def _act(self, step: int, passes: list[int], harm: str) -> None:
        action, self._action = self._action, None
        path, message = self._context.core.path or Path("trace"), f"a NaN or Inf reached {harm} at step {step}"
        if action == "stop" and not self.is_closing:
            raise NonFiniteError(f"{message}; `analyze {path}` says where it was born")
        if action == "dump":
            kept, self._kept = [self._kept[number] for number in passes if number in self._kept], {}
            with _unused(path).open("xb") as file:
                torch.save({"step": step, "passes": replaced(kept, torch.Tensor.cpu)}, file)
            endings.say(f"traintape: {message}; its batch and the generators' state are in {file.name}")


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    distinct = unexpanded(tensor)
    return tensor.detach().clone() if distinct is tensor else distinct.detach().clone().expand(tensor.shape)


def _unused(trace: Path) -> Path:
    path, number = trace.with_suffix(".dump.pt"), 0
    while path.exists():
        number += 1
        path = trace.with_suffix(f".dump.{number}.pt")
    return path
