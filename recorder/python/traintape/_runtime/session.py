"""One recording: wires the observers to the core, and takes them off again."""

import json
import os
import platform
import signal
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer

from traintape import _native, _torch
from traintape._capture.backward import Backward
from traintape._capture.calls import Forward
from traintape._capture.discovery import Discovery
from traintape._capture.extras import Extras
from traintape._capture.losses import Losses
from traintape._capture.models import Models
from traintape._capture.optimizers import Optimizers, inner_optimizer
from traintape._capture.steps import Steps
from traintape._capture.taps import Taps
from traintape._inspect.naming import named, prefixed
from traintape._inspect.objects import as_number, is_tensor
from traintape._integrations.mirror import Mirror
from traintape._measure.meter import Meter
from traintape._runtime import endings, ranks, threads
from traintape._runtime.context import Context
from traintape._runtime.guard import Guard, warn
from traintape._runtime.options import Options
from traintape._runtime.patches import Undo, wrap
from traintape._runtime.paths import trace_path
from traintape._signals.batches import Batches
from traintape._signals.components import Components, Naming
from traintape._signals.generators import Generators
from traintape._signals.outcomes import Outcomes
from traintape._signals.probe import Probe


class Session:
    def __init__(self, path: Path, options: Options, is_launched: bool = False) -> None:
        """Under the launcher, models are discovered, and the file is opened once one trains."""
        versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
        core = _native.Recorder(json.dumps(options.for_core()), versions)
        self._wanted_path, self._is_launched, self.is_opened = path, is_launched, False
        #: Called once the trace has been opened.
        self.on_open: Callable[[], None] = lambda: None
        own_threads = threads.Threads(takes_all=is_launched)
        self._context = context = Context(
            core,
            options,
            own_threads,
            Guard(core, own_threads, options.strict),
            Meter(),
            Models(core),
            Optimizers(core),
            self.open,
        )
        if not is_launched:
            self.open()
        self._outcomes, self._components, taps = Outcomes(context), Components(context), Taps(context)
        self._batches, self._steps = Batches(context, self._outcomes), Steps(context, self._outcomes)
        discovery = Discovery(context, self._steps.models_changed) if is_launched else None
        extras = Extras(discovery, Generators(context), Probe(context))
        self._losses = losses = Losses(context, self._batches, self._components)
        self._forward = Forward(context, taps, self._batches, losses, self._steps, extras)
        backward = Backward(context, taps, self._batches, self._components, self._steps, extras)
        mirror = Mirror(context, self._log)
        self._endings = endings.Endings(self._forward.origin_of)
        self._undo: list[Undo] = [
            wrap(signal, "signal", endings.set_handler),
            wrap(sys, "exit", self._endings.note_exit),
        ]
        #: Lists of bare parameters that the user gave for a model, and may have made just for that.
        self._given: list[object] = []
        for observer in (
            own_threads,
            discovery,
            self._batches,
            losses,
            self._forward,
            backward,
            self._steps,
            extras.generators,
            mirror,
        ):
            self._undo += observer.install() if observer else []
        for missing, reason in _torch.LACKING:
            context.guard.unseen(missing, reason)

    def open(self) -> None:
        if not self.is_opened:
            self.is_opened = True
            path = self._wanted_path
            if self._is_launched and path.is_relative_to(Path.cwd()):
                path = path.relative_to(Path.cwd())  # As the user would type it.
            try:
                self._context.core.open(*ranks.place(path, self._context.options))
            except OSError as error:
                if not self._is_launched or self._context.options.strict:
                    raise
                # The launcher has tried the path before the script began, so it has gone bad since.
                self._context.guard.active = False
                endings.say(f"traintape: {error.strerror or error}; training goes on, unrecorded")
            self.on_open()

    @property
    def path(self) -> Path:
        return self._context.core.path or self._wanted_path

    @property
    def run_id(self) -> str:
        return self._context.core.run_id or ""

    @classmethod
    def of(cls, model: Any, optimizer: Any, path: Any, options: Options) -> "Session":
        if issubclass(type(optimizer), str | os.PathLike):
            raise TypeError(
                "the second argument is the optimizer, not the path; write record(model, None, path) if there is none"
            )
        models = prefixed(model)
        optimizers = [] if optimizer is None else named(optimizer, "optimizer", Optimizer, "torch.optim.Optimizer")
        session = cls(trace_path(path), options)
        session._given += [item for _, item in models if type(item) in (torch.nn.ParameterList, torch.nn.ParameterDict)]
        for prefix, module in models:
            session._context.models.add_given(module, prefix)
        for name, item in optimizers:
            session._context.optimizers.add(inner_optimizer(item), name or type(inner_optimizer(item)).__name__)
        if options.include and not session._context.models.is_any_selected():
            warn(f"include={options.include} matches no module or parameter; names are those of named_modules()")
        return session

    def may_be_helped_here(self) -> bool:
        """False on a thread that works for another run."""
        return self._context.threads.may_be_helped_by(threads.current_with_parent())

    def log(self, scalars: Mapping[str, Any]) -> None:
        for name, value in scalars.items():
            self._context.guard(self._log)(name, value)

    def _log(self, name: str, value: Any) -> None:
        if value is None:
            return
        try:
            reading = self._context.meter.number(float(value) if as_number(value) is None else value)
        except (TypeError, ValueError):
            raise TypeError(f"log({name}=...) got a {type(value).__name__}; give it a number or a tensor") from None
        if reading:
            self._context.core.log(name, reading)
            if is_tensor(value):
                self._components.name(value, name, Naming.VARIABLE, reading)

    def declare_batch(self, inputs: Any, targets: Any) -> None:
        self._context.guard(self._batches.declare)(inputs, targets)

    def mark_evaluation(self, name: str | None) -> str | None:
        return self._context.guard(self._context.core.mark_evaluation)(name)

    def end_step(self) -> None:
        self._context.guard(self._steps.end_step)()

    def flush(self) -> None:
        """Waits until all that has been observed is in the file."""
        self._context.guard.run(self._context.meter.drain)
        self._context.core.flush()

    def detach(self) -> None:
        """Undoes every hook and wrap, and leaves the file alone."""
        self._context.guard.active = False
        while self._undo:
            self._undo.pop()()
        self._given.clear()

    def close(self, error: BaseException | None) -> None:
        guard, end = self._context.guard, self._endings.describe(error)
        try:
            guard.run(self._losses.close, error)
            guard.run(self._steps.close)
            guard.run(self._context.meter.drain)
            guard.run(self._outcomes.collect)
            guard.run(self._outcomes.report)
        finally:
            try:
                self.detach()
            finally:  # Even at a second Ctrl-C.
                core, lacks_status = self._context.core, end == {"reason": "exit"}
                if not (lacks_status and core.finish_at_exit()) and (line := core.finish(json.dumps(end))):
                    endings.say(line)
