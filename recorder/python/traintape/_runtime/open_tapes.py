"""The recordings that are open in this process, and what becomes of them when it exits or forks."""

from __future__ import annotations

import atexit
import importlib
import os
import sys
from typing import TYPE_CHECKING

from traintape._runtime import endings

if TYPE_CHECKING:
    from traintape._tape import Tape

tapes: list[Tape] = []
_inherited: list[Tape] = []


def flush_all() -> None:
    for tape in tapes:
        tape._session.flush()


@atexit.register
def close_all() -> None:
    for tape in tapes[::-1]:
        tape._close(endings.error_of_program())


def close_with_process() -> None:
    """A process that `multiprocessing` has forked runs its own finalizers, and no exit handlers."""
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing is not None and multiprocessing.parent_process() is not None:
        importlib.import_module("multiprocessing.util").Finalize(None, close_all, exitpriority=0)


def _disown_in_child() -> None:
    """A forked child leaves its parent's traces alone; not even their destructors may run."""
    for tape in tapes:
        tape._session.detach()
    _inherited.extend(tapes)
    tapes.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_in_child)
