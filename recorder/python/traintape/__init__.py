"""A flight recorder for neural network training.

with traintape.record(model, optimizer, "trace.parquet"):
    ...  # the training loop, unchanged

Then run `analyze trace.parquet`.
"""

from traintape._native import VERSION as _VERSION
from traintape._tape import Tape, log, record, start, stop

__version__ = _VERSION
__all__ = ["Tape", "log", "record", "start", "stop"]
