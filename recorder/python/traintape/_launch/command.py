"""The launcher's command line."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NoReturn

from traintape._launch import SETTINGS
from traintape._native import VERSION
from traintape._runtime.options import Options
from traintape._runtime.paths import trace_path
from traintape._tape import DEFAULT_PATH

_DESCRIPTION = """\
Runs a PyTorch training script without any change to it, and records the training in a trace.
Python processes that the script starts are recorded too, if they train."""
_EXAMPLES = """\
examples:
  python -m traintape train.py --epochs 3
      Record train.py to trace.parquet. Then run `analyze trace.parquet`.
  python -m traintape -o runs/a.parquet --every 10 train.py
      Choose the path, and record tensor statistics at every 10th step only.
  python -m traintape --on-non-finite stop -m package.train
      Run a module, and stop at the first NaN or Inf.
  torchrun --nproc-per-node 2 -m traintape train.py
      Record each rank, to trace.rank0.parquet and trace.rank1.parquet."""


def _every(text: str) -> int | str:
    """Any other word is refused along with the other options' mistakes."""
    try:
        return int(text)
    except ValueError:
        return text


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m traintape",
        usage="%(prog)s [options] (SCRIPT | -m MODULE) [ARGS...]",
        description=_DESCRIPTION,
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("-o", "--output", metavar="PATH", help=f"where to write the trace (default: {DEFAULT_PATH})")
    add("--every", type=_every, metavar="N|auto", help="record tensors at every Nth step, or as 2%% of the time allows")
    add("--probe", action="store_true", help="run the model again on the first batch, to check how it is wired")
    add("--eager", action="store_true", help="turn torch.compile off, to record inside; results may differ slightly")
    add("--include", action="append", metavar="GLOB", help="record only these modules and parameters; may be repeated")
    add("--exclude", action="append", metavar="GLOB", help="do not record these; may be repeated")
    add("--no-updates", dest="updates", action="store_false", help="save memory by not measuring weight updates")
    add("--max-size", metavar="SIZE", help="the most disk space to use; near it, fewer steps are kept (default: 2GB)")
    add("--on-non-finite", choices=["stop", "dump"], help="at the first harmful NaN or Inf, stop or save the batch")
    add("--strict", action="store_true", help="raise errors inside the recorder, instead of warning about them")
    add("--run-id", metavar="ID", help="the run's id; give a resumed job the id of the run that it continues")
    add("--start-step", type=int, metavar="N", help="the first step's number; above 0, it continues the run at PATH")
    add("--version", action="version", version=f"traintape {VERSION}")
    add("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as python -m does")
    add("script", nargs=argparse.REMAINDER, help="the script and its own arguments")
    return parser


def _now_at(path: Path) -> float:
    """The time by the clock of the path's file system. Raises if a trace cannot be written there."""
    if not path.parent.is_dir():
        raise FileNotFoundError(0, "its folder does not exist; create that first, or choose another path")
    # As long as the longest name that a run uses, and with a byte in it, which a full disk refuses.
    with tempfile.NamedTemporaryFile(dir=path.parent, prefix=f".{path.name}.", suffix=".trial") as file:
        os.write(file.fileno(), b"\0")
        return os.fstat(file.fileno()).st_mtime


def _interpreter_flags() -> list[str]:
    own = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv)]
    # The last of them ends in the `m` of `-m traintape`, or is joined with the name.
    return [*own[:-1], *([own[-1][:-1]] if own[-1] != "-m" else [])] if own and own[-1].endswith("m") else own


def main() -> NoReturn:
    parser, given = _parser(), sys.argv[1:]
    # torchrun's older interface puts this before all other arguments.
    for_script = [given.pop(0)] if given and given[0].startswith(("--local-rank=", "--local_rank=")) else []
    options = vars(parser.parse_args(given))
    script, module = options.pop("script", []), options.pop("module", None)
    command = (script[1:] if script[:1] == ["--"] else script) if module is None else ["-m", *module, *script]
    if not command or command == ["-m"]:
        parser.error("name the script to run, as in: python -m traintape train.py")
    if module is None and not Path(command[0]).exists():
        parser.error(f"{command[0]} does not exist; name a Python script, or a module after -m")
    if sys.flags.ignore_environment or sys.flags.no_site:
        parser.error(
            "Python's flags -E, -I and -S prevent the recorder from starting; remove them, or use traintape.record()"
        )
    is_path_given = "output" in options
    try:
        path, is_eager = trace_path(options.pop("output", DEFAULT_PATH)).absolute(), options.pop("eager", False)
    except (ValueError, OSError) as error:
        parser.error(getattr(error, "strerror", None) or str(error))
    try:
        Options.checked(options)
        settings = {
            "path": str(path),
            "is_path_given": is_path_given,
            "options": options,
            "eager": is_eager,
            "time": _now_at(path),
            "process": os.getpid(),
        }
    except (ValueError, TypeError) as error:
        parser.error(str(error))
    except OSError as error:
        parser.error(f"cannot record to {path}: {error.strerror}")

    boot = str(Path(__file__).absolute().with_name("boot"))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [boot, os.environ.get("PYTHONPATH")]))
    os.environ[SETTINGS] = json.dumps(settings)
    if is_eager:
        print(
            "traintape: torch.compile is off, so results may differ slightly from those of a compiled run",
            file=sys.stderr,
        )
    name = 1 if module is None else 2
    command = [sys.executable, *_interpreter_flags(), *command[:name], *for_script, *command[name:]]
    if os.name == "nt":
        sys.exit(subprocess.call(command))
    os.execv(sys.executable, command)
