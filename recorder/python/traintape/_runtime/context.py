"""What all observers of a recording share."""

from collections.abc import Callable

from traintape import _native
from traintape._capture.models import Models
from traintape._capture.optimizers import Optimizers
from traintape._capture.parameters import Parameters
from traintape._measure.meter import Meter
from traintape._runtime.guard import Guard
from traintape._runtime.observers import Events
from traintape._runtime.options import Options
from traintape._runtime.threads import Threads
from traintape._runtime.trainers import Trainers


class Context:
    def __init__(
        self, core: _native.Recorder, options: Options, threads: Threads, on_training: Callable[[], None]
    ) -> None:
        self.core, self.options, self.threads = core, options, threads
        #: Called whenever training is seen. Under the launcher, the first call opens the trace.
        self.on_training = on_training
        self.guard = Guard(core, threads, options.strict)
        self.events = Events(self.guard)
        self.meter = Meter()
        self.models = Models(core, self.events)
        self.trainers = Trainers(core, self.models)
        self.optimizers = Optimizers(core, self.events)
        self.parameters = Parameters(self)
