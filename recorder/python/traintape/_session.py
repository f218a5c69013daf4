"""One recording: wires the observers to the core, and takes them off again."""

import json
import os
import platform
import sys
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch.nn import Module
from torch.optim import Optimizer

from traintape import _native
from traintape._guard import Guard
from traintape._measure.meter import Meter
from traintape._models import Models, unwrapped
from traintape._observe import Context
from traintape._observe.backward import Backward
from traintape._observe.batches import Batches
from traintape._observe.components import Components, Naming
from traintape._observe.forward import Forward
from traintape._observe.losses import Losses
from traintape._observe.steps import Steps
from traintape._observe.taps import Taps
from traintape._optimizers import Optimizers, inner_optimizer
from traintape._options import Options
from traintape._patches import Undo


class Session:
    def __init__(self, path: Path, options: Options, discovers: bool = False) -> None:
        versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
        core = _native.Recorder(path, json.dumps(options.for_core()), versions)
        self.path = core.path
        self._context = context = Context(
            core, options, Guard(core, options.strict), Meter(), Models(core), Optimizers(core), discovers
        )
        taps, components = Taps(context), Components(context)
        self._components, self._batches, self._steps = components, Batches(context), Steps(context)
        losses = Losses(context, self._batches, components)
        self._forward = Forward(context, taps, self._batches, losses, self._steps)
        backward = Backward(context, taps, self._batches, components, self._steps)
        self._undo: list[Undo] = []
        #: The models and optimizers that the user named, which the registries hold only weakly.
        self._given: list[object] = []
        for observer in (self._batches, losses, self._forward, backward, self._steps):
            self._undo += observer.install()

    @classmethod
    def of(cls, model: Any, optimizer: Any, path: Any, options: Options) -> "Session":
        if isinstance(optimizer, str | os.PathLike):
            raise TypeError(
                "the second argument is the optimizer, not the path; write record(model, None, path) if there is none"
            )
        models = _named(model, "model", Module, "torch.nn.Module")
        optimizers = [] if optimizer is None else _named(optimizer, "optimizer", Optimizer, "torch.optim.Optimizer")
        if not models:
            raise ValueError("there is no model to record; give a torch.nn.Module, or a list with at least one")
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"path={path!r} is not a path; give a string such as 'trace.parquet'")
        session = cls(Path(path).expanduser(), options)
        session._given += [item for _, item in models + optimizers]
        for prefix, module in _prefixed(models):
            session._context.models.add(module, prefix)
        for name, item in optimizers:
            session._context.optimizers.add(inner_optimizer(item), name or type(inner_optimizer(item)).__name__)
        return session

    def log(self, scalars: Mapping[str, Any]) -> None:
        for name, value in scalars.items():
            self._context.guard(self._log)(name, value)

    def _log(self, name: str, value: Any) -> None:
        if value is None:
            return
        try:
            reading = self._context.meter.number(value)
        except (TypeError, ValueError):
            raise TypeError(f"log({name}=...) got a {type(value).__name__}; give it a number or a tensor") from None
        if reading:
            self._context.core.log(name, reading)
            if isinstance(value, torch.Tensor):
                self._components.name(value, name, Naming.VARIABLE, reading)

    def declare_batch(self, inputs: Any, targets: Any) -> None:
        self._context.guard(self._batches.declare)(inputs, targets)

    def mark_evaluation(self, name: str | None) -> str | None:
        return self._context.guard(self._context.core.mark_evaluation)(name)

    def end_step(self) -> None:
        self._context.guard(self._steps.end_step)()

    def detach(self) -> None:
        """Undoes every hook and wrap, and leaves the file alone."""
        self._context.guard.active = False
        while self._undo:
            self._undo.pop()()
        self._given.clear()

    def close(self, error: BaseException | None) -> None:
        guard = self._context.guard
        end = {"reason": "finished" if error is None else "exit" if isinstance(error, SystemExit) else "exception"}
        if error is not None and not isinstance(error, SystemExit):
            end["exception"] = type(error).__name__
            if (module := self._forward.origin_of(error)) is not None:
                end["module"] = module
        try:
            guard.run(self._steps.close)
            guard.run(self._context.meter.drain)
        finally:
            self.detach()
            line = self._context.core.finish(json.dumps(end))
            if line is not None and sys.stderr is not None:
                print(line, file=sys.stderr)


def _named(given: Any, argument: str, kind: type, kind_name: str) -> list[tuple[str | None, Any]]:
    """One object, a list of them, or a dict of them by name."""
    items: list[tuple[str | None, Any]]
    if isinstance(given, Mapping):
        items = [(str(name), item) for name, item in given.items()]
    else:
        items = [(None, item) for item in (given if isinstance(given, list | tuple) else [given])]
    for _, item in items:
        if not isinstance(item, kind) and not isinstance(getattr(item, "optimizer", None), kind):
            raise TypeError(
                f"{argument} is of type {type(item).__name__}; give a {kind_name}, or a list or dict of them"
            )
    return items


def _prefixed(models: list[tuple[str | None, Module]]) -> list[tuple[str, Module]]:
    """A lone model's names carry no prefix; several go by their class, numbered where it repeats."""
    classes = [type(unwrapped(model)).__name__ for _, model in models]
    counts, prefixed = Counter(classes), []
    for position, ((name, model), kind) in enumerate(zip(models, classes, strict=True)):
        by_class = "" if len(models) == 1 else kind if counts[kind] == 1 else f"{kind}{position}"
        prefixed.append((by_class if name is None else name, model))
    return prefixed
