"""The observers that have no hooks of their own on passes, and are called by those that do."""

from dataclasses import dataclass

from traintape._observe.discovery import Discovery
from traintape._observe.generators import Generators
from traintape._observe.probe import Probe


@dataclass(frozen=True)
class Extras:
    #: Under the launcher only.
    discovery: Discovery | None
    generators: Generators
    probe: Probe
