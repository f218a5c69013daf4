"""Hands each finished step's scalars and norms to the user's `logger`."""

from traintape import _torch
from traintape._capture.loggers import not_copied
from traintape._runtime.context import Context
from traintape._runtime.events import ModelAboutToRun, RecordingEnded, StepMeasured
from traintape._runtime.observers import Subscriber, on
from traintape._runtime.options import Options


class Logger(Subscriber):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._unreported: dict[int, dict[str, float]] = {}

    @classmethod
    def is_wanted(cls, options: Options) -> bool:
        return options.logger is not None

    @on(StepMeasured)
    def _collect(self, event: StepMeasured) -> None:
        self._unreported.setdefault(event.number, {}).update(event.values)

    @on(ModelAboutToRun, RecordingEnded)
    def _report(self, _: ModelAboutToRun | RecordingEnded) -> None:
        """Not as soon as a step is measured, since several optimizers may share one step."""
        while self._unreported and self.options.logger is not None:
            step = min(self._unreported)
            with not_copied(), _torch.with_overrides():
                self.options.logger(self._unreported.pop(step), step)
