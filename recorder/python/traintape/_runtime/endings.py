"""How a program ends, as far as Python tells. The core itself catches the signals that end one."""

import contextlib
import dis
import os
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, TextIO

from traintape import _native
from traintape._integrations import ByClass

_EXIT_SIGNALS = ByClass(lambda integration: integration.exit_signals)
_outermost: FrameType | None = None


class _Unwound(SystemExit):
    """Stands for the `SystemExit` that is ending the program, which an exit handler cannot get at."""


def watch_program() -> None:
    """Keeps the frame that the program runs in. Nothing else shows an exit handler that `SystemExit` was raised."""
    global _outermost
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    while frame is not None:
        _outermost, frame = frame, frame.f_back


def _has_been_unwound(frame: FrameType) -> bool:
    caller: FrameType | None = sys._getframe()
    while caller is not None and caller is not frame:
        caller = caller.f_back
    return caller is None and not dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN")


def error_of_program() -> BaseException | None:
    """What is ending the program, unless it has run to its end."""
    if (error := sys.exc_info()[1]) is not None:
        return error
    # A prompt outlives its errors.
    if hasattr(sys, "ps1") or _outermost is None or not _has_been_unwound(_outermost):
        return None
    # The interpreter keeps any other exception here, but so do debuggers and test runners.
    error = getattr(sys, "last_value", None)
    trace = getattr(error, "__traceback__", None)
    return error if trace is not None and trace.tb_frame is _outermost else _Unwound()


class Endings:
    """Describes how a recording ended, as the detail of the trace's last row."""

    def __init__(self, origin_of: Callable[[BaseException], str | None]) -> None:
        self._origin_of = origin_of
        self._last_exit: dict[str, Any] = {"reason": "exit"}

    def note_exit(self, exit_: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        """Wraps `sys.exit`. It keeps a description and not the exception, which would keep its frames alive."""
        try:
            exit_(*args, **kwargs)
        except SystemExit as error:
            if threading.current_thread() is threading.main_thread():
                self._last_exit = self.describe(error)
            raise

    def describe(self, error: BaseException | None) -> dict[str, Any]:
        if error is None:
            return {"reason": "finished"}
        if isinstance(error, _Unwound):
            return self._last_exit
        if not isinstance(error, SystemExit):
            return {"reason": "exception", "exception": type(error).__name__, "module": self._origin_of(error)}
        if signal := _EXIT_SIGNALS.first(type(error)):
            return {"reason": "signal", "signal": signal}
        status = error.code % 256 if isinstance(error.code, int) else int(error.code is not None)
        # `mp.spawn` and many scripts catch an exception only to exit with a failure.
        if status and error.__context__ is not None and not isinstance(error.__context__, SystemExit):
            return self.describe(error.__context__)
        return {"reason": "exit", "status": status}


def set_handler(set_signal: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Wraps `signal.signal`. Python does not see the core's handler, so whoever puts back what it found,
    as Lightning does, puts back the default action."""
    earlier = set_signal(*args, **kwargs)
    _native.catch_signals()
    return earlier


def say(line: str) -> None:
    """In one write, so that ranks' lines do not run into each other. On a full disk, text that was
    left in the stream's buffer would change the exit status."""
    stream: TextIO = sys.stderr
    is_redirected = stream is not sys.__stderr__
    with contextlib.suppress(AttributeError, OSError, ValueError):  # It may be None, or closed.
        if is_redirected:
            stream.write(f"{line}\n")
        else:
            stream.flush()
            os.write(stream.fileno(), f"{line}\n".encode(stream.encoding, "backslashreplace"))
