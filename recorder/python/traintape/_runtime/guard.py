"""Keeps the recorder's own errors out of training."""

import contextlib
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

from traintape import _native, _torch
from traintape._errors import NonFiniteError
from traintape._runtime import endings, threads

P = ParamSpec("P")
R = TypeVar("R")
# A panic in Rust is no `Exception`.
_FAILURES = (Exception, _native.Panic)
# In seconds. An observer may run the user's logger, which may wait for the thread that waits for its turn.
_LONGEST_WAIT = 10


def warn(message: str) -> None:
    """A warning that stays one even where warnings are turned into errors."""
    try:
        warnings.warn(f"traintape: {message}", RuntimeWarning, stacklevel=2)
    except RuntimeWarning as warning:
        endings.say(str(warning))


_pauses: list[threads.Thread] = []


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Hides what runs within from every recording, and what it starts on other threads from this thread's."""
    thread = threads.current()
    _pauses.append(thread)
    try:
        yield
    finally:
        _pauses.remove(thread)


class Guard:
    def __init__(self, core: _native.Recorder, threads: threads.Threads, strict: bool) -> None:
        self.active = True
        self._core, self._threads = core, threads
        #: Observers take turns.
        self._turn = threading.RLock()
        self._strict = strict
        self._said: dict[str, str] = {}

    def _is_paused(self) -> bool:
        return any(thread is threads.current() or self._threads.has(thread) for thread in _pauses[:])

    def __call__(self, observe: Callable[P, R]) -> Callable[P, R | None]:
        """`observe`, made to return None when it fails, is being compiled, or has no run to see."""

        def guarded(*args: Any, **kwargs: Any) -> R | None:
            if _torch.is_compiling():
                return None
            return self.run(observe, *args, **kwargs)

        return guarded

    def native(self, quick: Callable[..., object], rest: Callable[..., None] | None = None) -> Callable[..., None]:
        """Guards a native hook, which the compiler cannot take up. `rest` takes the calls that it declines."""

        def guarded(*args: Any) -> None:
            if _torch.is_compiling() or not self.active or (_pauses and self._is_paused()):
                return
            try:
                if _torch.has_function_mode():
                    with _torch.without_overrides():
                        is_done = quick(*args)
                else:
                    is_done = quick(*args)
                if is_done or rest is None:
                    return
            except _FAILURES as error:
                self.fail(quick.__qualname__, error)
                return
            self.run(rest, *args)

        return guarded

    def run(self, observe: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R | None:
        if not self.active or (_pauses and self._is_paused()):
            return None
        # Between two compiled regions, the compiler would otherwise take up the recorder's code.
        callback = _torch.set_frame_callback(None)
        has_turn = False
        try:
            has_turn = self._turn.acquire(True, _LONGEST_WAIT)
            if not has_turn or not self.active or _torch.is_symbolic():
                return None
            with _torch.without_overrides():
                return observe(*args, **kwargs)
        except NonFiniteError:
            raise
        except _FAILURES as error:
            self.fail(getattr(observe, "__qualname__", "an observer"), error)
            return None
        finally:
            if has_turn:
                self._turn.release()
            _torch.set_frame_callback(callback)

    def fail(self, where: str, error: BaseException) -> None:
        if self._strict:
            raise error
        # The message may hold paths or data, so the trace gets the type alone.
        if self.unseen("observation", f"{type(error).__name__} in {where}"):
            cause = f"{type(error).__name__}: {error}"
            warn(f"an observation was dropped, and training goes on ({cause}); strict=True raises")

    def unseen(self, signal: str, reason: str) -> bool:
        """Says in the trace that a signal is missing. False if that has been said already."""
        if reason in self._said:
            return False
        self._said[reason] = signal
        self._core.unseen(signal, reason)
        return True

    def start_afresh(self) -> None:
        """Makes the core forget all but what is unseen."""
        self._core.forget()
        for reason, signal in self._said.items():
            self._core.unseen(signal, reason)
