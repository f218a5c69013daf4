"""Records a process that the launcher has started, or a child of one, from when it imports PyTorch."""

import atexit
import functools
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from traintape import _integrations, _tape
from traintape._launch import SETTINGS
from traintape._runtime import endings, open_tapes
from traintape._runtime.imports import ImportWatch
from traintape._runtime.options import Options, OptionValues

_tapes: list[_tape.Tape] = []
#: Empty unless this process is being recorded.
_settings: dict[str, Any] = {}


def watch() -> None:
    if SETTINGS not in os.environ:
        return
    settings = json.loads(os.environ[SETTINGS])
    ImportWatch(["torch"], lambda _: _begin(settings))
    if settings["eager"]:
        ImportWatch(["torch._dynamo"], _switch_compilation_off)
    if settings["process"] == os.getpid():
        atexit.register(_say_if_nothing_trained, settings)


def _switch_compilation_off(dynamo: Any) -> None:
    # Merely disabled, a newer compiler raises under `fullgraph=True`.
    if hasattr(dynamo, "set_stance"):
        dynamo.set_stance("force_eager")
    else:
        dynamo.config.disable = True


def _record(settings: dict[str, Any], **defaults: Any) -> None:
    from traintape._runtime.session import Session

    session = Session(Path(settings["path"]), Options.checked(defaults | settings["options"]), is_launched=True)
    _tapes.append(_tape.Tape(session))


def _begin(settings: dict[str, Any]) -> None:
    try:
        from traintape._runtime.patches import wrap_once_imported

        _record(settings)
        for start in (start for integration in _integrations.registered() for start in integration.trainer_starts):
            wrap_once_imported(start.package, {start.method: functools.partial(_start_trainer, settings, start.step)})
    except Exception as error:
        endings.say(f"traintape: cannot record with this version of PyTorch ({error!r}); the script runs without it")
        return
    _settings.update(settings)
    if hasattr(os, "register_at_fork"):
        # A forked child that trains gets a trace of its own.
        os.register_at_fork(after_in_child=lambda: _record(settings))


def _is_waiting() -> bool:
    """Whether the launcher's recording is in place, and has seen no training yet."""
    return bool(_tapes) and _tapes[-1] in open_tapes.tapes and not _tapes[-1]._session.is_opened


def _start_trainer(
    settings: dict[str, Any], step_of: Callable[..., int], start: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """A trainer that resumes from a checkpoint continues the run at the launcher's path."""
    started = start(*args, **kwargs)
    try:
        if _is_waiting() and (step := step_of(*args, **kwargs)) > 0:
            _tapes[-1].close()
            _record(settings, start_step=step)
            _tapes[-1]._session.find_optimizers()
    except Exception as error:
        endings.say(f"traintape: cannot tell whether the trainer resumes ({error!r}); if it does, pass --start-step")
    return started


def make_way_for_callback(path: Path, options: OptionValues) -> tuple[Path, OptionValues] | None:
    """The path and options for a trainer's callback, with the launcher's on top. None if the launcher is recording."""
    if not _settings:
        return path, options
    if _is_waiting():
        _tapes[-1].close()
    elif _tapes[-1] in open_tapes.tapes:
        return None
    _settings["has_made_way"] = True
    return Path(_settings["path"]) if _settings["is_path_given"] else path, options | _settings["options"]


def _say_if_nothing_trained(settings: dict[str, Any]) -> None:
    if settings["process"] != os.getpid():
        return
    open_tapes.close_all()
    # The folder is looked at only for children's traces, since its disk may have stalled.
    if _settings.get("has_made_way") or any(tape._session.is_opened for tape in _tapes):
        return
    path = Path(settings["path"])
    traces = [
        found for found in path.parent.glob("*") if found.name.startswith(path.stem) and found.suffix == path.suffix
    ]
    if not any(trace.stat().st_mtime >= settings["time"] for trace in traces):
        cause = (
            "ran no backward pass and no optimizer step" if "torch" in sys.modules else "trained nothing with PyTorch"
        )
        stale = f"; {path.name} is from an earlier run" if path in traces else ""
        endings.say(f"traintape: nothing was recorded, because the script never trained: it {cause}{stale}")
