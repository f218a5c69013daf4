"""Records a process that the launcher has started, or a child of one, from when it imports PyTorch."""

import atexit
import json
import os
import sys
from pathlib import Path
from typing import Any

from traintape import _tape
from traintape._launch import SETTINGS
from traintape._runtime import endings, open_tapes
from traintape._runtime.imports import ImportWatch
from traintape._runtime.options import Options

_tapes: list[_tape.Tape] = []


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


def _begin(settings: dict[str, Any]) -> None:
    def record() -> None:
        from traintape._runtime.session import Session

        session = Session(Path(settings["path"]), Options.checked(settings["options"]), is_launched=True)
        _tapes.append(_tape.Tape(session))

    try:
        record()
    except Exception as error:
        endings.say(f"traintape: cannot record with this version of PyTorch ({error!r}); the script runs without it")
        return
    if hasattr(os, "register_at_fork"):
        # A forked child that trains gets a trace of its own.
        os.register_at_fork(after_in_child=record)


def _say_if_nothing_trained(settings: dict[str, Any]) -> None:
    if settings["process"] != os.getpid():
        return
    open_tapes.close_all()
    # The folder is looked at only for children's traces, since its disk may have stalled.
    if any(tape._session.is_opened for tape in _tapes):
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
