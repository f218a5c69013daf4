"""Asks `analyze` about a run, and holds its findings against what the case declares."""

import json
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from zoo.case import Case

Finding = dict[str, Any]

# Rules that watch a trend can place its start only so well.
ONSET_TOLERANCE = 10


def analyze(folder: Path) -> list[Finding]:
    done = subprocess.run(["analyze", folder, "--format", "json", "--no-plots"], capture_output=True, text=True)
    if done.returncode not in (0, 1):
        raise RuntimeError(f"analyze ended with status {done.returncode}: {done.stderr.strip()}")
    return list(json.loads(done.stdout)["findings"])


@dataclass
class Outcome:
    case: Case
    seed: int
    findings: list[Finding] = field(default_factory=list)
    error: str | None = None

    @property
    def name(self) -> str:
        return f"{self.case.name} seed {self.seed}"

    @property
    def alarms(self) -> list[Finding]:
        return [finding for finding in self.findings if finding["severity"] != "note"]

    @property
    def leading(self) -> list[Finding]:
        return [finding for finding in self.alarms if finding["caused_by"] is None]

    @property
    def extras(self) -> list[Finding]:
        return [finding for finding in self.leading if finding["rule"] not in self.case.expects]

    @property
    def passed(self) -> bool:
        if self.error:
            return False
        if not self.case.expects:
            return not self.alarms
        named = self.alarms[:1] if len(self.case.expects) == 1 else self.leading
        return {*self.case.expects} <= {finding["rule"] for finding in named}

    @property
    def on_time(self) -> bool:
        if self.case.onset is None or not self.passed:
            return False
        step = self.alarms[0]["first_step"]
        return step is not None and abs(step - self.case.onset) <= ONSET_TOLERANCE

    def describe(self, findings: Sequence[Finding]) -> str:
        found = "; ".join(f"{finding['rule']}: {finding['message'].splitlines()[0]}" for finding in findings)
        return f"{self.name}: " + (f"raised {self.error}" if self.error else found or "nothing")


def report(outcomes: Sequence[Outcome]) -> Iterator[str]:
    faulty = [outcome for outcome in outcomes if outcome.case.expects]
    healthy = [outcome for outcome in outcomes if not outcome.case.expects]
    rules = sorted({rule for outcome in faulty for rule in outcome.case.expects})
    groups = {rule: [outcome for outcome in faulty if outcome.case.expects == (rule,)] for rule in rules}
    groups |= {"two faults": [outcome for outcome in faulty if len(outcome.case.expects) > 1], "all": faulty}

    yield f"{'rule':22}{'cause first':>16}{'further cause':>16}{'near onset':>16}"
    for name, group in groups.items():
        if group:
            first = _fraction([outcome.passed for outcome in group])
            further = _fraction([bool(outcome.extras) for outcome in group])
            timely = _fraction([outcome.on_time for outcome in group if outcome.case.onset is not None])
            yield f"{name:22}{first:>16}{further:>16}{timely:>16}"
    yield f"\nhealthy runs with a warning or error: {_fraction([bool(outcome.alarms) for outcome in healthy])}"
    yield f"runs that raised: {_fraction([bool(outcome.error) for outcome in outcomes])}\n"

    for outcome in faulty:
        if not outcome.passed:
            yield f"miss         {outcome.describe(outcome.leading)}"
    for outcome in healthy:
        if not outcome.passed:
            yield f"{'miss' if outcome.error else 'false alarm':13}{outcome.describe(outcome.leading)}"
    for outcome in faulty:
        if outcome.passed and outcome.extras:
            yield f"further      {outcome.describe(outcome.extras)}"
        if outcome.passed and outcome.case.onset is not None and not outcome.on_time:
            steps = f"step {outcome.alarms[0]['first_step']}, not {outcome.case.onset}"
            yield f"off onset    {outcome.name}: {steps}"


def _fraction(flags: Sequence[bool]) -> str:
    return f"{sum(flags)}/{len(flags)} {sum(flags) / len(flags):6.1%}" if flags else "-"
