"""What loss functions return, and the dicts of losses that models return."""

import functools
import inspect
import threading
import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, functional

from traintape import _torch
from traintape._inspect.frames import program_frames, variables
from traintape._inspect.nested import children
from traintape._inspect.objects import is_tensor
from traintape._native import Pass
from traintape._runtime.context import Context
from traintape._runtime.patches import Undo, wrap
from traintape._signals.batches import Batches
from traintape._signals.components import Components, Naming, is_scalar

_FUNCTIONS = [
    name
    for name in vars(functional)
    if not name.startswith("_") and (name.endswith("_loss") or "cross_entropy" in name)
] + ["kl_div"]

_OVER_CLASSES = ("cross_entropy", "nll_loss")
_TALLY = ("valid_targets", "distinct_targets", "target_entropy")

#: A loss function's reduction and the target that it ignores.
_How = tuple[str | None, int | None]


@functools.cache
def _parameters(function: str) -> dict[str, Any]:
    """A loss function's parameters in order, with their defaults."""
    return {
        name: parameter.default
        for name, parameter in inspect.signature(getattr(functional, function)).parameters.items()
    }


class Losses:
    def __init__(self, context: Context, batches: Batches, components: Components) -> None:
        self._context, self._batches, self._components = context, batches, components
        #: The threads that are within a loss function; one may call another.
        self._inside: set[int] = set()
        self._last_pass_with_loss: int | None = None

    def install(self) -> list[Undo]:
        return [wrap(functional, name, functools.partial(self._call, name)) for name in _FUNCTIONS]

    def _call(self, name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        thread = threading.get_ident()
        if thread in self._inside or not self._context.threads.has_current():
            return function(*args, **kwargs)
        self._inside.add(thread)
        try:
            loss = function(*args, **kwargs)
        finally:
            self._inside.discard(thread)
        self._context.guard.run(self._function_returned, name, loss, args, kwargs)
        return loss

    def _function_returned(self, name: str, loss: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        defaults = _parameters(name)
        given = defaults | dict(zip(defaults, args, strict=False)) | kwargs
        reduction, ignore_index = given.get("reduction"), given.get("ignore_index")
        how = (
            reduction if type(reduction) is str else None,
            ignore_index if type(ignore_index) is int else None,
        )
        self._returned(name, loss, next(iter(given.values())), given.get("target", given.get("targets")), how)

    def _returned(self, name: str, loss: Any, prediction: Any, target: Any, how: _How = (None, None)) -> None:
        if not is_tensor(loss) or _torch.is_in_backward():
            return
        meter, pass_ = self._context.meter, self._context.core.current_pass(torch.is_grad_enabled())
        if pass_ is not None and (reading := meter.tensor(loss)):
            self._last_pass_with_loss = pass_.id
            self._batches.after_loss(pass_, target)
            due = (prediction if pass_.is_detailed else None, target)
            operands = [meter.tensor(operand) if is_tensor(operand) else None for operand in due]
            self._context.core.criterion(pass_, name, how, reading, operands)
            self._components.name(loss, name, Naming.FUNCTION, reading)
            if name in _OVER_CLASSES and is_tensor(target) and target.dtype == torch.int64:
                tally = meter.classes(target, prediction.shape[min(1, prediction.dim() - 1)], how[1])
                for signal, number in zip(_TALLY, tally, strict=False):
                    if number:
                        self._context.core.signal(pass_, signal, number)

    def close(self, error: BaseException | None) -> None:
        """A loop that gives up at a NaN loss never calls `backward`, and leaves that loss in a variable."""
        pass_ = self._context.core.current_pass(True)
        if pass_ is None or not pass_.is_differentiable or not self._context.core.is_in_pass():
            return
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)] if error is not None else []
        values = (value for frame in (*frames, *program_frames()) for _, value in variables(frame))
        losses = {
            id(value): value for value in values if type(value) is Tensor and not value.is_leaf and is_scalar(value)
        }
        for loss in losses.values():
            if reading := self._context.meter.tensor(loss):
                self._context.core.signal(pass_, "unfinished_loss", reading)

    def after_foreign_call(self, module: Module, args: tuple[Any, ...], output: Any) -> None:
        """A module outside the model that makes losses of tensors is a criterion of the user's."""
        if not args or (is_tensor(output) and output.dim()):
            return
        pass_ = self._context.core.current_pass(torch.is_grad_enabled())
        if pass_ is not None:
            self._returned_by_module(pass_, type(module).__name__, output, args[1] if len(args) > 1 else None)
            self._components.name_entries(output)

    def after_call(self, pass_: Pass, output: Any, is_outermost: bool) -> None:
        if is_tensor(output) and output.dim() > 1:
            return
        self._components.name_entries(output)
        if is_outermost:
            self._returned_by_module(pass_, "model", output, None)

    def _returned_by_module(self, pass_: Pass, name: str, output: Any, target: Any) -> None:
        """Notes a loss that no loss function of PyTorch's has made."""
        if self._last_pass_with_loss == pass_.id and name == "model":
            return
        entries = (item for key, item in children(output) if type(key) is str and key == "loss")
        loss = output if is_tensor(output) else next(entries, None)
        if not is_scalar(loss):
            return
        if self._last_pass_with_loss == pass_.id:
            self._components.name(loss, name, Naming.FUNCTION)
        elif name != "model" or loss is not output:
            self._returned(name, loss, None, target)
