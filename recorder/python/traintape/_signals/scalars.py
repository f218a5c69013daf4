"""The scalars that the program logs."""

from traintape._runtime.events import ScalarLogged
from traintape._runtime.observers import Subscriber, on


class Scalars(Subscriber):
    @on(ScalarLogged)
    def _record(self, event: ScalarLogged) -> None:
        self.core.log(event.name, event.reading)
