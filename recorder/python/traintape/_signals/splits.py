"""Tells apart the splits that a program evaluates without a loader, by where in the program each loss is computed."""

from traintape._inspect.frames import program_frames, variables
from traintape._runtime.context import Context
from traintape._runtime.events import LossComputed
from traintape._runtime.observers import Subscriber, on

# Only these words are stored, so that no other text of the program's reaches the trace.
_SPLITS = {"train", "training", "val", "valid", "validation", "dev", "eval", "test"}


class Splits(Subscriber):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        #: A number for the hash of each place.
        self._places: dict[int, int] = {}
        self._last_pass: int | None = None

    @on(LossComputed)
    def _note_place(self, event: LossComputed) -> None:
        pass_ = event.pass_
        if pass_.is_differentiable or pass_.has_loader or pass_.id == self._last_pass:
            return
        self._last_pass = pass_.id
        lines, splits = [], []
        for frame in program_frames():
            lines.append((frame.f_code.co_filename, frame.f_lineno, frame.f_lasti))
            splits += [value for _, value in variables(frame) if type(value) is str and value in _SPLITS]
        place = self._places.setdefault(hash((*lines, *splits)), len(self._places))
        pass_.set_place(place, splits[0] if splits else None)
