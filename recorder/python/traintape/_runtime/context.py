"""The observers. Each watches one part of training and tells the core what it sees."""

from collections.abc import Callable
from dataclasses import dataclass

from traintape import _native
from traintape._capture.models import Models
from traintape._capture.optimizers import Optimizers
from traintape._measure.meter import Meter
from traintape._runtime.guard import Guard
from traintape._runtime.options import Options
from traintape._runtime.threads import Threads

COMPILED = "modules inside a compiled graph are not observed; to see them, run with --eager or without compiling"


@dataclass(frozen=True)
class Context:
    """What all observers of a recording share."""

    core: _native.Recorder
    options: Options
    threads: Threads
    guard: Guard
    meter: Meter
    models: Models
    optimizers: Optimizers
    #: Called whenever training is seen. Under the launcher, the first call opens the trace.
    on_training: Callable[[], None]
