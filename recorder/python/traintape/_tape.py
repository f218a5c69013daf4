"""The public face of a recording. PyTorch is imported only when one starts."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any

from traintape._runtime import endings, open_tapes
from traintape._runtime.options import Options, OptionValues

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module
    from torch.optim import Optimizer
    from typing_extensions import Self, Unpack

    from traintape._runtime.session import Session

    Models = Module | Sequence[Module] | Mapping[str, Module]
    Optimizers = Optimizer | Sequence[Optimizer] | Mapping[str, Optimizer] | None

DEFAULT_PATH = "trace.parquet"

#: The recording that `start` has begun, by thread.
_started: dict[threading.Thread, Tape] = {}


class Tape:
    """A recording in progress, from `record` or `start`. Once closed, it ignores what it is told."""

    def __init__(self, session: Session) -> None:
        self._session = session
        open_tapes.tapes.append(self)
        self._handled_at_start = id(sys.exc_info()[1])
        endings.watch_program()
        open_tapes.close_with_process()
        session.on_open = open_tapes.close_with_process

    @property
    def path(self) -> Path:
        """Where the trace is: a numbered name, if another run holds the one asked for."""
        return self._session.path

    @property
    def run_id(self) -> str:
        """The run's id. Give it to the recording that continues this one."""
        return self._session.run_id

    def log(self, **scalars: float | Tensor) -> None:
        """Records numbers at the current step. A tensor stays on its device until the step ends."""
        self._session.log(scalars)

    def batch(self, inputs: Any, targets: Any = None) -> None:
        """Says what the next forward pass's batch is, where the recorder would not find it."""
        self._session.declare_batch(inputs, targets)

    @contextlib.contextmanager
    def eval(self, name: str = "eval") -> Iterator[None]:
        """Marks the passes within as an evaluation of this name."""
        outer = self._session.mark_evaluation(str(name))
        try:
            yield
        finally:
            self._session.mark_evaluation(outer)

    def step(self) -> None:
        """Ends a step where no optimizer does. Call it after the weights have changed."""
        self._session.end_step()

    def close(self) -> None:
        """Ends the recording, undoes every hook and finishes the file."""
        error = sys.exc_info()[1]  # As in a `finally` block.
        self._close(None if id(error) == self._handled_at_start else error)

    def _close(self, error: BaseException | None) -> None:
        try:
            open_tapes.tapes.remove(self)
        except ValueError:
            return
        self._session.close(error)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._close(error)


def record(
    model: Models,
    optimizer: Optimizers = None,
    path: str | os.PathLike[str] = DEFAULT_PATH,
    **options: Unpack[OptionValues],
) -> Tape:
    """Records training until the `with` block ends.

    Args:
        model: A module, a list of them, or a dict that names them.
        optimizer: Likewise, or None. Any other optimizer that steps these models is found too.
        path: Where to write. An earlier trace there is moved to a numbered name.
        every: Take tensor statistics at each Nth step only. Losses, rates and batches are always taken.
        include: Globs of the modules and parameters to record; a module covers all within it.
        exclude: Globs of those to leave out.
        updates: False keeps no copy of the weights, and so measures no updates.
        strict: Raise on an error inside the recorder, rather than warn once and go on.
        max_size: As the trace nears this size, in bytes or as in "2GB", tensor rows are kept for ever fewer steps.
        probe: Run the active checks on the first batch, and store their results.
        logger: Called as `logger(values, step)` with each finished step's scalars and norms.
        on_non_finite: At the first NaN or Inf that does harm, "stop" raises `NonFiniteError`, and
            "dump" saves that step's batches and the generators' state beside the trace.
        run_id: The run's id, which the pieces of a resumed run share.
        start_step: The number of the first step. Above 0, and without `run_id`, it continues the run at `path`.
    """
    from traintape._runtime.session import Session

    return Tape(Session.of(model, optimizer, path, Options.checked(options)))


def start(
    model: Models,
    optimizer: Optimizers = None,
    path: str | os.PathLike[str] = DEFAULT_PATH,
    **options: Unpack[OptionValues],
) -> Tape:
    """Like `record`, until `stop`, this thread's next `start` or the program's end."""
    _stop([thread for thread in list(_started) if thread is threading.current_thread() or not thread.is_alive()])
    tape = _started[threading.current_thread()] = record(model, optimizer, path, **options)
    return tape


def stop() -> None:
    """Ends the recording that `start` began on this thread, or else the one that this thread may work for."""
    if (thread := threading.current_thread()) in _started:
        _stop([thread])
    else:
        _stop([thread for thread, tape in list(_started.items()) if tape._session.may_be_helped_here()][-1:])


def _stop(threads: list[threading.Thread]) -> None:
    for thread in threads:
        if tape := _started.pop(thread, None):
            tape.close()


def log(**scalars: float | Tensor) -> None:
    """Records numbers in whatever this thread's work is recorded in, and does nothing otherwise."""
    for tape in open_tapes.tapes[:]:
        if tape._session.may_be_helped_here():
            tape.log(**scalars)
