"""Keeps the recorder's own errors out of training. The native half is in `guard.rs`."""

import contextlib
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

from traintape import _native, _torch
from traintape._errors import NonFiniteError
from traintape._runtime import endings
from traintape._runtime.threads import Thread, Threads, current_thread
from traintape._runtime.versions import versions

P = ParamSpec("P")
R = TypeVar("R")
# A panic in Rust is not an `Exception`.
_FAILURES = (Exception, _native.Panic)


def warn(message: str) -> None:
    """Warns, and never raises, even where warnings are turned into errors."""
    try:
        warnings.warn(f"traintape: {message}", RuntimeWarning, stacklevel=2)
    except RuntimeWarning as warning:
        endings.say(str(warning))


_pauses: list[Thread] = []


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Hides this thread's work from every recording, and other threads' work from this thread's recordings."""
    thread = current_thread()
    _pauses.append(thread)
    try:
        yield
    finally:
        _pauses.remove(thread)


class Guard:
    """All observing is done through `run`, or through `Events.emit`, which enters the guard in the same way.

    Inside, the thread holds the recording's lock, and the compiler and `__torch_function__` are off. Nothing runs
    while the recording is paused or over, or while tensors are being traced.
    """

    def __init__(self, core: _native.Recorder, threads: Threads, strict: bool) -> None:
        self._core, self._threads, self._strict = core, threads, strict
        #: What the trace says is unseen, by the reason.
        self._unseen: dict[str, str] = {}
        self.native = _native.Guard(core, self, _pauses, threading.RLock(), _torch)
        self.run, self.deactivate = self.native.run, self.native.deactivate

    def __call__(self, observer: Callable[P, R]) -> Callable[P, R | None]:
        """`observer`, made to run inside the guard, for callers that the compiler may trace."""

        def guarded(*args: Any, **kwargs: Any) -> R | None:
            return None if _torch.is_compiling() else self.run(observer, *args, **kwargs)

        return guarded

    def is_paused(self) -> bool:
        return any(thread is current_thread() or self._threads.has(thread) for thread in _pauses[:])

    def absorbs(self, observer: object, error: BaseException) -> bool:
        """Whether training goes on after an observer's error. It warns once for each observer and type of error."""
        if self._strict or isinstance(error, NonFiniteError) or not isinstance(error, _FAILURES):
            return False
        kind = type(error).__name__
        # The error's message may hold paths or data, so the trace gets only its type.
        if self.unseen("observation", f"{kind} in {getattr(observer, '__qualname__', 'an observer')}"):
            warn(
                f"a measurement failed and is missing from the trace ({kind}: {error}). "
                "Training continues. To raise the error instead, record with strict=True."
            )
        return True

    def unseen(self, signal: str, reason: str) -> bool:
        """Notes in the trace that something could not be observed. False if the trace has this reason already."""
        if reason in self._unseen:
            return False
        self._unseen[reason] = signal
        self._core.unseen(signal, reason)
        return True

    def start_afresh(self) -> None:
        """Makes the core forget everything except what is unseen, and note the libraries that are loaded by now."""
        self._core.forget(versions())
        for reason, signal in self._unseen.items():
            self._core.unseen(signal, reason)
