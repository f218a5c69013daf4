"""What a run of the suite is."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Case:
    name: str  # Such as "sft.lora.truncated": its script, its healthy run, and any mistake.
    library: str
    program: str
    settings: dict[str, Any]
    expects: str | None = None  # The rule that names the mistake.
    twin: str | None = None  # The same run without the mistake.

    def but(self, mistake: str, expects: str, **settings: Any) -> "Case":
        """Enters this run with a mistake, and returns this run."""
        name = f"{self.name}.{mistake}"
        CASES[name] = Case(name, self.library, self.program, self.settings | settings, expects, self.name)
        return self


CASES: dict[str, Case] = {}


@dataclass(frozen=True)
class Script:
    library: str
    program: str

    def healthy(self, name: str, **settings: Any) -> Case:
        name = f"{self.program}.{name}"
        CASES[name] = Case(name, self.library, self.program, settings)
        return CASES[name]
