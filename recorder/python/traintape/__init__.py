"""A flight recorder for neural network training.

Record a training loop, and then run `analyze trace.parquet` to see what went wrong:

    with traintape.record(model, optimizer, "trace.parquet"):
        ...  # the training loop, unchanged

To record a script without editing it, run `python -m traintape train.py`.
"""

import importlib as _importlib
import typing as _typing

from traintape._errors import NonFiniteError
from traintape._native import VERSION as _VERSION
from traintape._tape import Tape, log, record, start, stop

__version__ = _VERSION
__all__ = [
    "CheckResult",
    "NonFiniteError",
    "Report",
    "Tape",
    "analyze",
    "check_batch_independence",
    "check_differentiable",
    "check_gradient_flow",
    "fingerprint",
    "log",
    "record",
    "start",
    "stop",
]

if _typing.TYPE_CHECKING:
    from traintape._analysis import Report, analyze
    from traintape._checks.differentiable import check_differentiable
    from traintape._checks.flow import check_gradient_flow
    from traintape._checks.independence import check_batch_independence
    from traintape._checks.result import CheckResult
    from traintape._fingerprint import fingerprint
    from traintape._integrations.lightning import LightningCallback as LightningCallback
    from traintape._integrations.transformers import TrainerCallback as TrainerCallback
else:
    # Loaded on first use, so that importing this package imports neither PyTorch nor a trainer.
    _MODULES = {
        "CheckResult": "_checks.result",
        "Report": "_analysis",
        "analyze": "_analysis",
        "check_batch_independence": "_checks.independence",
        "check_differentiable": "_checks.differentiable",
        "check_gradient_flow": "_checks.flow",
        "fingerprint": "_fingerprint",
    }

    def __getattr__(name: str) -> object:
        if name.endswith("Callback") and (
            callback := _importlib.import_module("traintape._integrations._callback").callback_class(name)
        ):
            return callback
        if name in _MODULES:
            return getattr(_importlib.import_module(f"traintape.{_MODULES[name]}"), name)
        raise AttributeError(f"module 'traintape' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted([*__all__, "__version__"])
