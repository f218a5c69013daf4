"""Runs the active checks on the first batch, before any update, and stores what they find."""

import functools
import json
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import Module

from traintape import _torch
from traintape._checks import flow, independence
from traintape._checks.result import CheckResult
from traintape._checks.sandbox import Arguments, CannotCheck
from traintape._checks.slices import Slice, slices
from traintape._inspect.naming import join
from traintape._inspect.wrappers import unwrapped, wrapped_by
from traintape._measure.memory import has_room
from traintape._runtime.context import Context
from traintape._runtime.events import BackwardEnded, BatchMatched, ModuleReturned
from traintape._runtime.observers import Subscriber, on
from traintape._runtime.options import Options

# A first pass may call several networks, or hundreds of layers that have no common module.
_MOST_MODELS = 4
# A larger output is not worth a second try, once the model has run on a smaller part of the batch.
_MOST_BYTES_TO_CONFIRM = 64 << 20
# Bounds what a check holds at once: an output, its log-probabilities, and their gradients or flags.
_COPIES_OF_OUTPUT = 8


def _fits(model: Module, part: Slice) -> bool:
    """Whether there is room for a copy of the weights, for their gradients, and for the outputs."""
    needs: Counter[torch.device] = Counter()
    for tensor in model.parameters():
        needs[tensor.device] += 2 * tensor.requires_grad * tensor.numel() * tensor.element_size()
    return all(has_room(device, size + _COPIES_OF_OUTPUT * part.output_bytes) for device, size in needs.items())


class Probe(Subscriber):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._probed: set[int] = set()
        self._batch_size: int | None = None

    @classmethod
    def is_wanted(cls, options: Options) -> bool:
        return options.probe

    @on(BatchMatched)
    def _note_batch_size(self, event: BatchMatched) -> None:
        self._batch_size = event.batch_size

    @on(ModuleReturned)
    def _probe_if_outermost(self, event: ModuleReturned) -> None:
        """A model within its wrappers counts as outermost."""
        if all(wrapped_by(caller) is not None for caller in event.callers):
            arguments = (event.args, event.kwargs)
            with _torch.with_overrides():
                self._probe(unwrapped(event.module), event.layer.name, arguments, event.output, self._batch_size)

    def _probe(self, model: Module, name: str, arguments: Arguments, output: Any, batch_size: int | None) -> None:
        """Not before the call, where a global hook sees no keyword arguments and lazy layers have no shape."""
        is_new = id(model) not in self._probed and len(self._probed) < _MOST_MODELS
        if is_new and torch.is_grad_enabled() and any(parameter.requires_grad for parameter in model.parameters()):
            self._probed.add(id(model))
            samples = independence.sample_axes(model, arguments, batch_size)
            with _torch.unobserved():
                parts = [part for part in slices(model, arguments, output, samples.axes[0]) if _fits(model, part)]
            # A few samples may give no gradient where the batch does, but what mixes them mixes all.
            self._run("gradient_flow", name, parts, functools.partial(flow.check, model), confirms=True)
            self._run("batch_independence", name, parts, lambda given: independence.probe(model, given, samples))

    def _run(
        self,
        check: str,
        prefix: str,
        parts: list[Slice],
        run: Callable[[Arguments], CheckResult],
        confirms: bool = False,
    ) -> None:
        """Goes on to a larger part of the batch only where a smaller one gives no answer."""
        result, reason = None, "there is too little free memory to run the model again"
        is_in_doubt = False
        for part in parts:
            if is_in_doubt and part.output_bytes > _MOST_BYTES_TO_CONFIRM:
                break
            try:
                result = run(part.arguments)
            except CannotCheck as error:
                reason, is_in_doubt = str(error), True
            except Exception as error:
                # The message may hold paths or data.
                reason = f"the model raised {type(error).__name__} when it was run again"
            else:
                if result.passed or not confirms:
                    break
                is_in_doubt = True
        if result is None:
            self._store(check, None, [], [reason])
        else:
            culprits = [join(prefix, name) if name else prefix for name in result._modules]
            self._store(check, result.passed, culprits, result.notes)

    @on(BackwardEnded)
    def _after_backward(self, event: BackwardEnded) -> None:
        """The program's own first backward pass shows which parameters its loss reaches."""
        for kind in (BatchMatched, ModuleReturned, BackwardEnded):
            self.listen(kind, False)
        returned = event.returned
        if not self._probed:
            self._store("batch_independence", None, [], ["no call of a trainable model was seen"])
        if self.context.parameters.source.why_hidden is not None:
            self._store("differentiable", None, [], ["the model is sharded"])
            return
        missing = [
            name
            for name, parameter in self.models.scan().parameters.items()
            if parameter.requires_grad and (parameter.grad if returned is None else returned.get(id(parameter))) is None
        ]
        self._store("differentiable", not missing, missing, [])

    def _store(self, check: str, passed: bool | None, culprits: list[str], notes: Any) -> None:
        self.core.probe(check, json.dumps({"passed": passed, "culprits": culprits, "notes": notes}))
