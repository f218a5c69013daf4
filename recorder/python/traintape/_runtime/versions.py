"""The versions of what a program trains with."""

import contextlib
import functools
import importlib.metadata
import platform
import sys

import torch

from traintape import _native


@functools.cache
def _installed(library: str) -> str | None:
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version(library)
    return None


def versions() -> dict[str, str]:
    """Of Python, PyTorch, and the training libraries that have been imported so far."""
    imported = {library: _installed(library) for library in _native.training_libraries() if library in sys.modules}
    known = {library: version for library, version in imported.items() if version is not None}
    return {"python": platform.python_version(), "torch": str(torch.__version__), **known}
