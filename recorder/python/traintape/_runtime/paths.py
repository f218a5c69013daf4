"""The path that a user gives for a trace."""

import errno
import os
import re
from pathlib import Path
from typing import Any

from traintape import _native

# `Path` makes one slash of the two. A single letter is a drive.
_ADDRESS = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+):/")


def trace_path(given: Any) -> Path:
    """Raises for what cannot name a file, before anything is touched."""
    text = os.fspath(given) if isinstance(given, str | os.PathLike) else None
    if not isinstance(text, str):
        raise TypeError(f"path={given!r} is not a path; give a string such as 'trace.parquet'")
    if (address := _ADDRESS.match(text)) and not os.path.isdir(address[0]):
        raise ValueError(
            f"cannot record to {text}: it is a URL ({address[1]}://), but a trace must be written to a file; "
            "give a local path and upload the trace afterwards, or a path where that storage is mounted"
        )
    path = Path(text).expanduser()
    if os.path.basename(text) in ("", os.curdir, os.pardir) or os.path.isdir(path):
        example = os.path.join(text, "trace.parquet")
        raise IsADirectoryError(
            errno.EISDIR,
            f"cannot record to {text or os.curdir}: it is a folder; name a file in that folder, such as {example}",
        )
    _native.check_path(path)
    return path
