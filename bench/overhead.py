"""Step time with a watcher over step time without, on the CPU.

Whole runs taken in turn are too noisy. So a bare and a watched process take short turns (A, B, B, A)
while the other is suspended, and a figure is the median of three such pairs' ratios of total time.
"""

import argparse
import contextlib
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import Tensor

from traintape import _native
from workloads import WORKLOADS

# Malloc would otherwise give memory back at random, and fault it in again.
STEADY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**36)}
TURN_SECONDS = 0.05
# They are far from 1, so one pair will do.
BASELINES = ("by hand", "wandb")


@contextlib.contextmanager
def worker(command: list[str]) -> Iterator[Callable[[int], float]]:
    """A suspended process, as a function that lets it take some steps and returns their seconds."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with tempfile.TemporaryDirectory() as folder:
        arguments = [*command, f"{folder}/trace.parquet"]
        with subprocess.Popen(
            arguments, **pipes, text=True, env=os.environ | STEADY, start_new_session=True
        ) as process:

            def take(steps: int) -> float:
                os.killpg(process.pid, signal.SIGCONT)
                print(steps, file=process.stdin, flush=True)
                answer = process.stdout.readline()
                if not answer:
                    raise SystemExit(f"this command failed; run it to see why: {' '.join(arguments)}")
                os.killpg(process.pid, signal.SIGSTOP)
                return float(answer)

            try:
                yield take
            finally:
                os.killpg(process.pid, signal.SIGCONT)


def ratio(program: list[str], watcher: str, seconds: float) -> tuple[float, float]:
    """One pair's ratio, and its bare step's seconds."""
    with worker([*program, "bare"]) as bare, worker([*program, watcher]) as watched:
        bare(1), watched(1), watched(1)
        steps = max(1, round(TURN_SECONDS / bare(1)))
        if steps > 1:  # Such short steps take longer to settle.
            bare(steps), watched(steps)
        turns, until = [], time.monotonic() + seconds
        while time.monotonic() < until:
            turns.append((bare(steps), watched(steps), watched(steps), bare(steps)))
    first, second, third, fourth = map(sum, zip(*turns, strict=True))
    return (second + third) / (first + fourth), (first + fourth) / (2 * steps * len(turns))


def rates() -> str:
    """Of reading a tensor that no cache holds."""
    tensor = torch.randn(2**27)

    def rate(read: Callable[[Tensor], object]) -> float:
        return tensor.nbytes / min(timeit.repeat(lambda: read(tensor), number=1, repeat=7)) / 1e9

    return f"the kernel reads {rate(_native.read):.1f} GB/s; memory gives torch.sum {rate(torch.sum):.1f} GB/s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--columns", nargs="+", help="default: all")
    parser.add_argument("--seconds", type=float, default=12, help="of turns, for each pair")
    parser.add_argument("--pairs", type=int, default=3)
    parser.add_argument("--tch", help="the tch front end's `bench` program")
    options = parser.parse_args()
    pytorch = [sys.executable, str(Path(__file__).with_name("workloads.py"))]
    columns = {"control": (pytorch, "bare")} | {
        name: (pytorch, name) for name in (*BASELINES, "idle hooks", "traintape", "skipped")
    }
    columns |= {"tch": ([options.tch], "traintape")} if options.tch else {}
    columns = {name: column for name, column in columns.items() if name in (options.columns or columns)}
    print(f"{'workload':12}" + "".join(f"{name:>11}" for name in columns) + f"{'bare step':>12}")
    for workload in options.workloads:
        print(f"{workload:12}", end="", flush=True)
        step = None
        for program, watcher in columns.values():
            if program != pytorch and workload == "llama":
                print(" " * 11, end="")
                continue
            count = 1 if watcher in BASELINES else options.pairs
            pairs = [ratio([*program, workload], watcher, options.seconds) for _ in range(count)]
            step = step or statistics.median(seconds for _, seconds in pairs)
            print(f"{statistics.median(found for found, _ in pairs):11.3f}", end="", flush=True)
        print(f"{1000 * step:9.1f} ms")
    print(rates())


if __name__ == "__main__":
    main()
