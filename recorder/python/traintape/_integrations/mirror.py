"""Copies the scalars that a program logs to TensorBoard, wandb, Lightning or a Trainer."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import Any

from traintape._inspect.nested import children
from traintape._inspect.objects import as_number
from traintape._runtime import threads
from traintape._runtime.context import Context
from traintape._runtime.imports import ImportWatch
from traintape._runtime.patches import Undo, wrap

_TENSORBOARD = [
    ("SummaryWriter", "add_scalar", "tag", "scalar_value"),
    ("SummaryWriter", "add_scalars", "main_tag", "tag_scalar_dict"),
]
#: By module: the class, the method, and its first parameters, which are a name and a value, or a dict of both.
#: A method without parameters passes on what has been copied already.
_LOGGERS: dict[str, list[tuple[str, ...]]] = {
    "torch.utils.tensorboard.writer": [*_TENSORBOARD],
    "tensorboardX.writer": [*_TENSORBOARD],
    # `wandb.log` is bound to a run's `log` when the run starts, which may be before the recording.
    "wandb.sdk.wandb_run": [("Run", "_log", "data")],
    "transformers.trainer": [("Trainer", "log", "logs")],
}
for _package in ("lightning.pytorch", "pytorch_lightning"):
    _LOGGERS[f"{_package}.core.module"] = [("LightningModule", "log", "name", "value")]
    _LOGGERS[f"{_package}.trainer.connectors.logger_connector.logger_connector"] = [("_LoggerConnector", "log_metrics")]

_logging_threads: set[int] = set()


@contextlib.contextmanager
def unmirrored() -> Iterator[None]:
    """What is logged within is in the trace already."""
    thread = threading.get_ident()
    is_outermost = thread not in _logging_threads
    _logging_threads.add(thread)
    try:
        yield
    finally:
        if is_outermost:
            _logging_threads.discard(thread)


def _text(name: Any) -> str | None:
    return str.__str__(name) if issubclass(type(name), str) else str(name) if type(name) is int else None


def _scalars(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if issubclass(type(value), Mapping):
        for key, item in children(value):
            if (part := _text(key)) is not None:
                yield from _scalars(f"{name}/{part}" if name else part, item)
    elif (number := as_number(value)) is not None and (isinstance(number, float) or number.numel() == 1):
        yield name, number


class Mirror:
    def __init__(self, context: Context, log: Callable[[str, Any], None]) -> None:
        self._context, self._log = context, log
        self._undo: list[Undo] = []

    def install(self) -> list[Undo]:
        return [self._unwrap, ImportWatch(list(_LOGGERS), self._imported).stop]

    def _unwrap(self) -> None:
        while self._undo:
            self._undo.pop()()

    def _imported(self, module: ModuleType) -> None:
        for class_name, method, *parameters in _LOGGERS[module.__name__]:
            owner = getattr(module, class_name, None)
            if hasattr(owner, method):
                self._undo.append(wrap(owner, method, functools.partial(self._call, parameters)))
            else:
                library = module.__name__.partition(".")[0]
                self._context.guard.unseen("logged scalars", f"this version of {library} cannot be mirrored")

    def _call(self, parameters: list[str], log: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        is_own = self._context.threads.may_be_helped_by(threads.current_with_parent())
        if is_own and parameters and threading.get_ident() not in _logging_threads:
            given = dict(zip(parameters, args[1:], strict=False)) | kwargs
            if (name := _text(given.get(parameters[0])) if len(parameters) > 1 else "") is not None:
                self._context.guard.run(self._copy, name, given.get(parameters[-1]))
        # Another thread's recording may have wrapped the same method, further in.
        with unmirrored() if is_own else contextlib.nullcontext():
            return log(*args, **kwargs)

    def _copy(self, name: str, value: Any) -> None:
        for scalar in _scalars(name, value):
            self._log(*scalar)
