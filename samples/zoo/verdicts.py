"""Keeps each run's findings, less their wording, to hold a changed analyzer against an earlier one."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

from zoo.score import Finding, Outcome


def _verdict(finding: Finding) -> str:
    cause = f", caused by {finding['caused_by']}" if finding["caused_by"] else ""
    return f"{finding['severity']}[{finding['rule']}] from step {finding['first_step']}{cause}"


def _by_run(outcomes: Sequence[Outcome]) -> dict[str, list[str]]:
    return {f"{own.case.family} {own.name}": [_verdict(finding) for finding in own.findings] for own in outcomes}


def save(outcomes: Sequence[Outcome], path: Path) -> None:
    path.write_text(json.dumps(_by_run(outcomes), indent=1) + "\n")


def differences(outcomes: Sequence[Outcome], earlier: dict[str, list[str]]) -> Iterator[str]:
    """The runs whose first finding has changed, or that have lost or gained one."""
    both = {name: (earlier[name], now) for name, now in _by_run(outcomes).items() if name in earlier}
    changed = {name: (old, new) for name, (old, new) in both.items() if old[:1] != new[:1] or {*old} != {*new}}
    yield f"runs whose findings have changed: {len(changed)} of {len(both)}"
    for name, (old, new) in changed.items():
        yield name + (" (the first finding)" if old[:1] != new[:1] else "")
        yield from (f"  - {verdict}" for verdict in old if verdict not in new)
        yield from (f"  + {verdict}" for verdict in new if verdict not in old)
