"""Keeps the recorder's own errors out of training."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

from traintape import _ending, _native, _torch
from traintape._errors import NonFiniteError

P = ParamSpec("P")
R = TypeVar("R")
# A panic in Rust is no `Exception`.
_FAILURES = (Exception, _native.Panic)


def warn(message: str) -> None:
    """A warning that stays one even where warnings are turned into errors."""
    try:
        warnings.warn(f"traintape: {message}", RuntimeWarning, stacklevel=2)
    except RuntimeWarning as warning:
        _ending.say(str(warning))


_pauses: list[None] = []


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Hides what runs within from every recording."""
    _pauses.append(None)
    try:
        yield
    finally:
        _pauses.pop()


class Guard:
    def __init__(self, core: _native.Recorder, strict: bool) -> None:
        self.active = True
        self._core = core
        self._strict = strict
        self._said: dict[str, str] = {}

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
            if _torch.is_compiling() or not self.active or _pauses:
                return
            try:
                if quick(*args) or rest is None:
                    return
            except _FAILURES as error:
                self.fail(quick.__qualname__, error)
                return
            self.run(rest, *args)

        return guarded

    def run(self, observe: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R | None:
        if not self.active or _pauses:
            return None
        # Between two compiled regions, the compiler would otherwise take up the recorder's code.
        callback = _torch.set_frame_callback(None)
        try:
            return None if _torch.is_symbolic() else observe(*args, **kwargs)
        except NonFiniteError:
            raise
        except _FAILURES as error:
            self.fail(getattr(observe, "__qualname__", "an observer"), error)
            return None
        finally:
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
