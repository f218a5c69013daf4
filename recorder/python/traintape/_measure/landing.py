"""Reads copies from a device without asking the device.

Training reads a step's numbers at the next step, once the device says that they have arrived. A run
that hangs has no next step, and a device that has failed says nothing. Nor may another thread ask,
since that would end the capture of a CUDA graph. So a copy's target starts out with a mark in each word.
"""

import functools
import threading
import time
import weakref
from typing import Protocol

import torch
from torch import Tensor

_MARK = 0x7A3C_91E5_D04B_86F1
_INTERVAL = 1.0


@functools.cache
def _can_pin(device_type: str) -> bool:
    """Most devices copy without blocking only into pinned memory."""
    try:
        return device_type != "mps" and torch.empty(1, device="cpu", pin_memory=True) is not None
    except RuntimeError:
        return False


def start_copy(words: Tensor) -> Tensor:
    target = torch.full(words.shape, _MARK, dtype=words.dtype, device="cpu", pin_memory=_can_pin(words.device.type))
    return target.copy_(words, non_blocking=True)


def landed(target: Tensor) -> list[int] | None:
    """Its words, once all of them are there."""
    words = target.tolist()
    return None if _MARK in words else words


class _Outbox(Protocol):
    def salvage(self) -> None: ...


_watched: list[weakref.ref[_Outbox]] = []
_thread: threading.Thread | None = None


def watch(outbox: _Outbox) -> None:
    """Has it salvaged each second, for as long as it lives."""
    global _thread
    _watched[:] = [*(known for known in _watched if known() is not None), weakref.ref(outbox)]
    if _thread is None or not _thread.is_alive():
        _thread = threading.Thread(target=_salvage_for_ever, name="traintape-landing", daemon=True)
        _thread.start()


def _salvage_for_ever() -> None:
    while True:
        time.sleep(_INTERVAL)
        _salvage()


def _salvage() -> None:
    for known in _watched[:]:
        if outbox := known():
            outbox.salvage()
