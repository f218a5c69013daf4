"""The program's own variables, whose names are the best that a loss term or a model has."""

import dis
import functools
import inspect
import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any


def program_frames() -> Iterator[FrameType]:
    """The callers outside PyTorch and this package, the nearest first."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in ("torch", "traintape"):
            yield frame
        frame = frame.f_back


@functools.lru_cache(maxsize=256)
def _looks_at_its_locals(code: CodeType) -> bool:
    """By the builtins that it loads, since `model.eval` has such a name too."""
    loaded = {step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"}
    return not loaded.isdisjoint(("locals", "vars", "exec", "eval"))


def variables(frame: FrameType) -> list[tuple[str, Any]]:
    if sys.version_info >= (3, 13) or not frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        return [item for item in frame.f_locals.items() if not item[0].startswith("_")]
    # Here `f_locals` fills a dict that the frame keeps, and shares with `locals()` and debuggers.
    if sys.gettrace() is not None or _looks_at_its_locals(frame.f_code):
        return []
    kept = frame.f_locals
    variables = list(kept.items())
    kept.clear()  # Or it would keep this step's tensors alive through the next.
    return variables
