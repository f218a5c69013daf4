"""The public API of a recording. PyTorch is imported only when one starts."""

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
    """A recording in progress, as `record` and `start` return it. After it is closed, its methods do nothing.

    Most training loops need none of these methods.
    """

    def __init__(self, session: Session) -> None:
        self._session = session
        open_tapes.tapes.append(self)
        self._handled_at_start = id(sys.exc_info()[1])
        endings.watch_program()
        open_tapes.close_with_process()
        session.on_open = open_tapes.close_with_process

    @property
    def path(self) -> Path:
        """The path of the trace. It has a number added if another run is still writing to the path that was given."""
        return self._session.path

    @property
    def run_id(self) -> str:
        """The run's id. Pass it as `run_id` to a recording that continues this run."""
        return self._session.run_id

    def log(self, **scalars: float | Tensor) -> None:
        """Records scalars at the current step.

        Args:
            **scalars: Numbers or tensors, by name. A tensor on a GPU causes no synchronization.

        Example:
            >>> tape.log(reward=episode_reward, kl=kl.mean())
        """
        self._session.log(scalars)

    def batch(self, inputs: Any, targets: Any = None) -> None:
        """Declares the batch of the next forward pass. Use it if the recorder does not find the right batch itself.

        After the first call, only declared batches are recorded.

        Args:
            inputs: Tensors or arrays, alone or in lists, tuples or dicts.
            targets: The same for the targets, if there are any.

        Example:
            >>> tape.batch(observations, actions)
            >>> loss = policy_loss(model, observations, actions)
        """
        self._session.declare_batch(inputs, targets)

    @contextlib.contextmanager
    def eval(self, name: str = "eval") -> Iterator[None]:
        """Marks the forward passes inside a `with` block as an evaluation.

        Args:
            name: The evaluation's name in the report, such as "val" or "test".

        Example:
            >>> with tape.eval("val"), torch.no_grad():
            ...     loss = criterion(model(inputs), targets)
        """
        outer = self._session.mark_evaluation(str(name))
        try:
            yield
        finally:
            self._session.mark_evaluation(outer)

    def step(self) -> None:
        """Ends a training step in a loop without an optimizer. Call it after the weights have changed.

        Example:
            >>> loss.backward()
            >>> with torch.no_grad():
            ...     weight -= learning_rate * weight.grad
            >>> tape.step()
        """
        self._session.end_step()

    def close(self) -> None:
        """Ends the recording, removes all hooks and finishes the file. Leaving the `with` block does the same."""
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
    """Records training until the `with` block ends. The training loop needs no change.

    Args:
        model: A module, a list of modules, or a dict of modules by name.
        optimizer: An optimizer, a list or dict of them, or None. Any other optimizer that updates these models
            is found and recorded too.
        path: Where to write the trace. An earlier trace at this path is renamed, with a number added.
        every: Record tensor statistics only at every Nth step; or, with "auto", as often as 2% of the training's
            time allows. Losses, learning rates and batches are always recorded.
        include: Glob patterns for the modules and parameters to record. A module includes everything inside it.
        exclude: Glob patterns for the modules and parameters not to record.
        updates: If False, weight updates are not measured, which saves the memory for a copy of the weights.
        strict: If True, an error inside the recorder is raised. Otherwise it gives one warning, and training continues.
        max_size: The most disk space to use, in bytes or as a string such as "2GB". As the trace gets close to
            it, fewer steps are kept.
        probe: If True, the model is run again on the first batch, for the same checks as the `check_*` functions.
        logger: A function that is called as `logger(values, step)` with the scalars and norms of each finished step.
        on_non_finite: What to do at the first NaN or Inf that harms training. "stop" raises `NonFiniteError`.
            "dump" saves that step's batches and the state of the random generators beside the trace.
        run_id: The run's id. Give a resumed job the id of the run that it continues.
        start_step: The number of the first step. If it is above 0 and there is no `run_id`, the recording continues
            the run at `path`.

    Example:
        >>> with traintape.record(model, optimizer, "trace.parquet"):
        ...     for inputs, targets in loader:
        ...         optimizer.zero_grad()
        ...         criterion(model(inputs), targets).backward()
        ...         optimizer.step()
    """
    from traintape._runtime.session import Session

    return Tape(Session.of(model, optimizer, path, Options.checked(options)))


def start(
    model: Models,
    optimizer: Optimizers = None,
    path: str | os.PathLike[str] = DEFAULT_PATH,
    **options: Unpack[OptionValues],
) -> Tape:
    """Starts a recording without a `with` block, as a notebook needs. It takes the arguments of `record`.

    The recording ends at `stop`, at the next `start` on this thread, or when the program ends.

    Example:
        >>> traintape.start(model, optimizer)
        >>> train(model, optimizer)
        >>> traintape.stop()
    """
    _stop([thread for thread in list(_started) if thread is threading.current_thread() or not thread.is_alive()])
    tape = _started[threading.current_thread()] = record(model, optimizer, path, **options)
    return tape


def stop() -> None:
    """Ends the recording that `start` began on this thread. On a helper thread, it ends that of the thread it helps."""
    if (thread := threading.current_thread()) in _started:
        _stop([thread])
    else:
        _stop([thread for thread, tape in list(_started.items()) if tape._session.may_be_helped_here()][-1:])


def _stop(threads: list[threading.Thread]) -> None:
    for thread in threads:
        if tape := _started.pop(thread, None):
            tape.close()


def log(**scalars: float | Tensor) -> None:
    """Records scalars at the current step of this thread's recording. It does nothing if there is no recording.

    Args:
        **scalars: Numbers or tensors, by name. A tensor on a GPU causes no synchronization.

    Example:
        >>> traintape.log(reward=episode_reward)
    """
    for tape in open_tapes.tapes[:]:
        if tape._session.may_be_helped_here():
            tape.log(**scalars)
