"""Trains one case in this process, and writes its error and its library's logs to `result.json`."""

import importlib
import json
import math
import sys
from dataclasses import asdict
from pathlib import Path

from libraries.cases import CASES
from libraries.logs import Logs

if __name__ == "__main__":
    case, logs, error = CASES[sys.argv[1]], Logs(), math.inf
    try:
        error = importlib.import_module(f"libraries.programs.{case.program}").train(logs, **case.settings)
    finally:
        Path("result.json").write_text(json.dumps({"error": error, "logs": asdict(logs)}))
