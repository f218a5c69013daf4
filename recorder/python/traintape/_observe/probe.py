"""Runs the active checks on the first batch, before any update, and stores what they find."""

import json
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import Module

from traintape._checks import flow, independence
from traintape._checks.result import CheckResult
from traintape._checks.sandbox import Arguments, CannotCheck
from traintape._naming import join
from traintape._observe import Context
from traintape._observe.parameters import Gradients

# A first pass may call several networks, or hundreds of layers that have no common module.
_MOST_MODELS = 4


class Probe:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.is_due = context.options.probe
        self._probed: set[int] = set()

    def after_call(self, model: Module, name: str, arguments: Arguments, batch_size: int | None) -> None:
        """Not before the call, where a global hook sees no keyword arguments and lazy layers have no shape."""
        is_new = id(model) not in self._probed and len(self._probed) < _MOST_MODELS
        if is_new and torch.is_grad_enabled() and any(parameter.requires_grad for parameter in model.parameters()):
            self._probed.add(id(model))
            self._run("gradient_flow", name, lambda: flow.check(model, arguments))
            self._run("batch_independence", name, lambda: independence.probe(model, arguments, batch_size))

    def _run(self, check: str, prefix: str, run: Callable[[], CheckResult]) -> None:
        try:
            result = run()
        except CannotCheck as reason:
            self._store(check, None, [], [str(reason)])
        except Exception as error:
            # The message may hold paths or data.
            self._store(check, None, [], [f"the model raised {type(error).__name__} when it was run again"])
        else:
            culprits = [join(prefix, name) if name else prefix for name in result._modules]
            self._store(check, result.passed, culprits, result.notes)

    def after_backward(self, returned: Gradients | None) -> None:
        """The program's own first backward pass shows which parameters its loss reaches."""
        if not self.is_due:
            return
        self.is_due = False
        if not self._probed:
            self._store("batch_independence", None, [], ["no call of a trainable model was seen"])
        if self._context.models.hidden_by is not None:
            self._store("differentiable", None, [], ["the model is sharded"])
            return
        missing = [
            name
            for name, parameter in self._context.models.scan().parameters.items()
            if parameter.requires_grad and (parameter.grad if returned is None else returned.get(id(parameter))) is None
        ]
        self._store("differentiable", not missing, missing, [])

    def _store(self, check: str, passed: bool | None, culprits: list[str], notes: Any) -> None:
        self._context.core.probe(check, json.dumps({"passed": passed, "culprits": culprits, "notes": notes}))
