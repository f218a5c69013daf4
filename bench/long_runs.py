"""The trace's size, and the analyzer's time and memory, on long runs. It needs some 5 GB of disk.

It records a real run of 7,000 steps. The larger traces repeat that run's rows under other step
numbers and ranks.
"""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pyarrow.compute as pc
import pyarrow.parquet as pq
import torch
from torch import nn

import traintape

STEPS = 7000
READ_AND_GROUP = """
import sys, time, polars as pl
began = time.perf_counter()
pl.read_parquet(sys.argv[1]).group_by("kind", "name").agg(pl.col("l2").mean())
print(time.perf_counter() - began)
"""


class Residual(nn.Sequential):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + super().forward(x) / 8


def resident_mb() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def record(path: Path, depth: int, steps: int) -> None:
    torch.manual_seed(0)
    blocks = (Residual(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 16)) for _ in range(depth))
    model, teacher = nn.Sequential(*blocks, nn.Linear(16, 4)), nn.Linear(16, 4)
    optimizer, memory = torch.optim.AdamW(model.parameters(), fused=True), []
    with traintape.record(model, optimizer, path):
        for step in range(1, steps + 1):
            inputs = torch.randn(16, 16)
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs), teacher(inputs).argmax(1)).backward()
            optimizer.step()
            memory += [f"{resident_mb():.0f}"] * (step % (steps // 5) == 0)
        closing = time.perf_counter()
    seconds = time.perf_counter() - closing
    print(f"{steps:,} steps: {', '.join(memory)} MB resident after each fifth; closing took {seconds:.2f} s")


def repeat(source: Path, target: Path, times: int, rank: int = 0, steps: int = STEPS) -> None:
    file = pq.ParquetFile(source)
    with pq.ParquetWriter(
        target,
        file.schema_arrow,
        compression="zstd",
        use_dictionary=["run", "phase", "optimizer", "kind", "name", "role", "detail"],
        use_byte_stream_split=["l2", "mean", "std", "min", "max", "mean_abs"],
    ) as writer:
        for turn in range(times):
            for batch in file.iter_batches(131_072):
                if batch["step"][0].as_py() >= steps:
                    break
                for name, shift in (("step", turn * STEPS), ("pass", turn * STEPS), ("rank", rank)):
                    at = batch.schema.get_field_index(name)
                    batch = batch.set_column(at, name, pc.add(batch[name], shift).cast(batch[name].type))
                is_last = turn == times - 1
                writer.write_batch(
                    batch.filter(
                        pc.or_(
                            pc.not_equal(batch["kind"], "run"),
                            pc.equal(batch["name"], "end" if is_last and turn else "start" if not turn else ""),
                        )
                    )
                )


def analyze(what: str, analyzer: str, *paths: Path) -> float:
    began = time.perf_counter()
    process = subprocess.Popen([analyzer, "--no-plots", *paths], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    seconds, rows = time.perf_counter() - began, sum(pq.read_metadata(path).num_rows for path in paths)
    if os.waitstatus_to_exitcode(status) not in (0, 1):
        raise SystemExit(f"analyze failed on {what}")
    print(f"{what}: {rows / 1e6:.1f} million rows in {seconds:.1f} s and {usage.ru_maxrss / 2**20:.2f} GiB")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("analyzer", help="a release build of `analyze`")
    parser.add_argument("--traces", type=Path, help="keep the traces here, and use those that are there")
    options = parser.parse_args()
    torch.set_num_threads(1)
    with contextlib.nullcontext(options.traces) if options.traces else tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        base, longer = folder / "base.parquet", folder / "longer.parquet"
        ranks = [folder / f"ranks.rank{rank}.parquet" for rank in range(64)]
        if not base.exists():
            record(folder / "small.parquet", depth=1, steps=100_000)
            record(base, depth=52, steps=STEPS)
        if not ranks[-1].exists():
            repeat(base, longer, times=10)
            for rank, path in enumerate(ranks):
                repeat(base, path, times=1, rank=rank, steps=STEPS * 10 // 64)
        print(f"{base.stat().st_size / pq.read_metadata(base).num_rows:.1f} bytes a row")
        seconds = min(analyze("one file", options.analyzer, base) for _ in range(2))
        polars = min(float(subprocess.check_output([sys.executable, "-c", READ_AND_GROUP, base])) for _ in range(2))
        print(f"that is {seconds / polars:.2f} times the {polars:.1f} s in which polars reads and groups it")
        analyze("ten times the steps", options.analyzer, longer)
        analyze("64 ranks", options.analyzer, *ranks)


if __name__ == "__main__":
    main()
