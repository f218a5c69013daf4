"""Records a case under the launcher, as its user would, and asks `analyze` about it."""

import json
import math
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from libraries.case import Case
from libraries.logs import Logs, disagreements

#: A mistake does harm if the error on held-out data is this many times that of the same run without it.
HARM = 1.05


def record(case: Case, folder: Path) -> None:
    """Leaves the trace, the result and the script's output in the folder."""
    unfinished = folder.with_name(f"{folder.name}.unfinished")
    for old in (folder, unfinished):
        shutil.rmtree(old, ignore_errors=True)
    unfinished.mkdir(parents=True)
    path = os.pathsep.join(filter(None, [str(Path(__file__).parent.parent), os.environ.get("PYTHONPATH")]))
    with (unfinished / "output.txt").open("w") as output:
        subprocess.run(
            [sys.executable, "-m", "traintape", "--strict", "-m", "libraries.run", case.name],
            cwd=unfinished,
            env=os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"},
            stdout=output,
            stderr=output,
        )
    if not (unfinished / "trace.parquet").exists():
        raise RuntimeError(f"{case.name} never trained:\n{(unfinished / 'output.txt').read_text()[-2000:]}")
    unfinished.rename(folder)


@dataclass
class Outcome:
    case: Case
    #: On held-out data; infinite if the script raised.
    error: float
    #: The warnings and errors, the cause first.
    alarms: list[dict[str, Any]]
    disagreements: list[str]

    @classmethod
    def of(cls, case: Case, folder: Path) -> "Outcome":
        trace, result = folder / "trace.parquet", json.loads((folder / "result.json").read_text())
        done = subprocess.run(["analyze", trace, "--format", "json", "--no-plots"], capture_output=True, text=True)
        if done.returncode not in (0, 1):
            raise RuntimeError(f"analyze ended with status {done.returncode} on {case.name}: {done.stderr.strip()}")
        report = json.loads(done.stdout)
        alarms = [finding for finding in report["findings"] if finding["severity"] != "note"]
        error = math.inf if math.isnan(result["error"]) else result["error"]
        return cls(case, error, alarms, list(disagreements(Logs(**result["logs"]), trace, report["run"])))

    @property
    def is_right(self) -> bool:
        return (self.alarms[0]["rule"] if self.alarms else None) == self.case.expects

    def is_harmed(self, twin: "Outcome") -> bool:
        return self.error > HARM * twin.error

    @property
    def verdict(self) -> str:
        return "; ".join(f"{own['rule']}: {own['message'].splitlines()[0]}" for own in self.alarms[:2]) or "nothing"
