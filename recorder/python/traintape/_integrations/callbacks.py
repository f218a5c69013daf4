"""Callbacks for Lightning and for Hugging Face's Trainer.

Each class is made on first use, because it must derive from its library's own.
"""

from __future__ import annotations

import functools
import importlib
import importlib.util
import os
import sys
from typing import TYPE_CHECKING, Any

from traintape._runtime.options import Options, OptionValues
from traintape._runtime.paths import trace_path
from traintape._tape import DEFAULT_PATH, Tape, record

if TYPE_CHECKING:
    from typing_extensions import Unpack


class _Callback:
    def __init__(self, path: str | os.PathLike[str] = DEFAULT_PATH, **options: Unpack[OptionValues]) -> None:
        """Takes the options of `record`."""
        Options.checked(options)
        self._path, self._options = trace_path(path), options
        self._tape: Tape | None = None

    def _start(self, model: Any, optimizers: Any, step: int) -> None:
        self._stop()
        options: OptionValues = {"start_step": step, **self._options}
        self._tape = record(model, optimizers, self._path, **options)

    def _stop(self, error: BaseException | None = None) -> None:
        if self._tape is not None:
            self._tape._close(error)
            self._tape = None


class LightningCallback(_Callback):
    """Records `Trainer.fit`: `Trainer(callbacks=[traintape.LightningCallback()])`."""

    #: Lightning counts each optimizer's step, and a trace counts one for those that step together.
    _steps_shared = 0
    _stepped: tuple[int, ...] = ()

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self._steps_shared = min(self._steps_shared, trainer.global_step)
        self._start(trainer.strategy.model, trainer.optimizers or None, trainer.global_step - self._steps_shared)

    def on_before_backward(self, trainer: Any, module: Any, loss: Any) -> None:
        self._stepped = ()

    def on_before_optimizer_step(self, trainer: Any, module: Any, optimizer: Any) -> None:
        earlier = () if id(optimizer) in self._stepped else self._stepped
        self._steps_shared += bool(earlier)
        self._stepped = (*earlier, id(optimizer))

    def state_dict(self) -> dict[str, int]:
        """Empty for most runs, whose checkpoints then stay as they were."""
        return {"steps_shared": self._steps_shared} if self._steps_shared else {}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._steps_shared = state.get("steps_shared", 0)

    def on_train_end(self, trainer: Any, module: Any) -> None:
        self._stop()

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        self._stop(exception)


class TrainerCallback(_Callback):
    """Records Hugging Face's `Trainer.train`: `Trainer(..., callbacks=[traintape.TrainerCallback()])`."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._start(given["model"], given.get("optimizer"), state.global_step)

    def on_train_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._stop()


_LIBRARIES = {
    "LightningCallback": (LightningCallback, ("lightning.pytorch", "pytorch_lightning"), "Callback"),
    "TrainerCallback": (TrainerCallback, ("transformers",), "TrainerCallback"),
}


@functools.cache
def callback_class(name: str) -> type:
    own, libraries, base = _LIBRARIES[name]
    installed = [library for library in libraries if importlib.util.find_spec(library.partition(".")[0])]
    if not installed:
        package = libraries[0].partition(".")[0]
        raise ImportError(f"traintape.{name} needs {package}; run `pip install {package}`")
    # Lightning comes under two names, and each takes only its own callbacks.
    in_use = [library for library in installed if library in sys.modules] or installed[:1]
    bases = [getattr(importlib.import_module(library), base) for library in in_use]
    return type(name, (own, *bases), {"__module__": "traintape", "__doc__": own.__doc__})
