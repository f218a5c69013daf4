"""The observers that have no hooks of their own on passes, and are called by those that do."""

from dataclasses import dataclass

from traintape._capture.discovery import Discovery
from traintape._signals.generators import Generators
from traintape._signals.probe import Probe


@dataclass(frozen=True)
class Extras:
    #: Under the launcher only.
    discovery: Discovery | None
    generators: Generators
    probe: Probe
