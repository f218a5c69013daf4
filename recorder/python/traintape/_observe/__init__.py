"""The observers. Each watches one part of training and tells the core what it sees."""

from dataclasses import dataclass

from traintape import _native
from traintape._guard import Guard
from traintape._measure.meter import Meter
from traintape._models import Models
from traintape._optimizers import Optimizers
from traintape._options import Options


@dataclass(frozen=True)
class Context:
    """What all observers of a recording share."""

    core: _native.Recorder
    options: Options
    guard: Guard
    meter: Meter
    models: Models
    optimizers: Optimizers
    #: Whether to take up every model and optimizer that the program uses.
    discovers: bool
