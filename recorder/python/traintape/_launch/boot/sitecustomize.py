"""Runs at the start of every Python process under the launcher, and then makes way for the real
`sitecustomize`. It may meet any version of Python, with or without this package."""

import os
import sys


def _boot() -> None:
    import importlib.util

    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if entry != here]
    sys.path.append(os.path.abspath(os.path.join(here, os.pardir, os.pardir, os.pardir)))
    try:
        from traintape._launch.process import watch
    except (ImportError, SyntaxError, TypeError):
        pass
    else:
        watch()
    finally:
        sys.path.pop()
    own = sys.modules.pop("sitecustomize")
    if importlib.util.find_spec("sitecustomize") is None:
        sys.modules["sitecustomize"] = own
    else:
        importlib.import_module("sitecustomize")


_boot()
