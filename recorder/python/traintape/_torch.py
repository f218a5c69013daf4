"""PyTorch's private names, each with what to do where a version lacks it."""

import contextlib
import functools
import importlib
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor


def find(module: str, path: str) -> Any:
    """An attribute by its dotted path, or None."""
    try:
        return functools.reduce(getattr, path.split("."), importlib.import_module(module))
    except (ImportError, AttributeError):
        return None


#: Each signal that this PyTorch cannot give, and why.
LACKING: list[tuple[str, str]] = []


def _private(path: str, fallback: Any, signal: str) -> Any:
    found = find("torch", path)
    if found is None:
        LACKING.append((signal, f"this PyTorch has no {path}, so {signal} may be misread"))
    return found or fallback


is_compiling: Callable[[], bool] = torch.compiler.is_compiling
_is_tracing = find("torch", "_C._is_tracing") or find("torch", "jit.is_tracing")
_is_transforming = _private("_C._are_functorch_transforms_active", lambda: False, "torch.func transforms")
graph_task_id = _private("_C._current_graph_task_id", lambda: -1, "checkpoint recomputations")
_without_modes = _private("utils._python_dispatch._disable_current_modes", contextlib.nullcontext, "dispatch modes")
#: Switch the `__torch_function__` of subclasses and modes off, and on again. Even `tensor.shape` calls it.
without_overrides = _private("_C.DisableTorchFunction", contextlib.nullcontext, "tensor subclasses")
with_overrides = find("torch", "_C._EnableTorchFunction") or contextlib.nullcontext
has_function_mode = find("torch", "_C._is_torch_function_mode_enabled") or (lambda: False)
#: One type of autograd's nodes.
NODE_TYPE = find("torch", "_C._functions.AccumulateGrad")
_without_autocast = _private("_C._DisableAutocast", contextlib.nullcontext, "tensors under autocast")

_dispatch_mode = find("torch", "_C._get_dispatch_mode") or (lambda _: None)
_count_dispatch_modes = find("torch", "_C._len_torch_dispatch_stack") or (lambda: 1)
_FX = sys.modules.get("torch.fx._symbolic_trace")
_FAKE = find("torch", "_C._TorchDispatchModeKey.FAKE")

#: Keeps the compiler out of a function, without importing the compiler now.
uncompiled = find("torch", "_disable_dynamo") or torch.compiler.disable

#: Swaps the compiler's frame callback, and returns the one before.
set_frame_callback: Callable[[Any], Any] = _private(
    "_C._dynamo.eval_frame.set_eval_frame", lambda _: None, "compiled code"
)


#: Each gives something false unless tensors are traced, transformed or watched by a mode.
ODDITIES: list[Callable[[], object]] = [_is_tracing, _is_transforming, _count_dispatch_modes]


def is_symbolic() -> bool:
    """Whether tensors are being traced or transformed, so that they are not the run's own."""
    return bool(
        getattr(_FX, "_is_fx_tracing_flag", False)
        or _is_tracing()
        or _is_transforming()
        or (_count_dispatch_modes() and _dispatch_mode(_FAKE) is not None)
    )


def is_in_backward() -> bool:
    """A module that is called now is being recomputed for a checkpoint."""
    return bool(graph_task_id() != -1)


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Hides the recorder's own ops from autograd, autocast and the user's modes.

    Selective checkpointing replays ops by their count, so one more would change gradients.
    """
    without_modes = _without_modes() if _count_dispatch_modes() else contextlib.nullcontext()
    with torch.no_grad(), without_modes, without_overrides(), _without_autocast():
        yield


def version(tensor: Tensor) -> int:
    """Counts a tensor's changes in place. Inference tensors keep no count."""
    return 0 if tensor.is_inference() else tensor._version


def is_reentered(code_name: str, frame: FrameType | None) -> bool:
    """Whether the nearest function of this name on the stack is running further out as well.

    It tells a nested call from one whose predecessor was interrupted before its closing hook.
    """
    while frame is not None and not (frame.f_code.co_name == code_name and _is_torch(frame)):
        frame = frame.f_back
    if frame is None:
        return True
    code = frame.f_code
    while (frame := frame.f_back) is not None:
        if frame.f_code is code:
            return True
    return False


def _is_torch(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("torch.")
