"""Runs one case with one seed, in as many processes as it has ranks."""

import os
import sys
import tempfile
import warnings
from datetime import timedelta
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing

from zoo.case import Case
from zoo.loop import Record

# PyTorch's own complaints about what the cases do on purpose.
EXPECTED_WARNINGS = ("Using a target size", "None of the inputs have requires_grad", ".*lr_scheduler.step")


def record_case(case: Case, seed: int, folder: Path) -> None:
    """Writes `trace.parquet` into the folder, or one trace for each rank."""
    import traintape  # Here, so that cases run bare without it.

    folder.mkdir(parents=True, exist_ok=True)
    run_case(case, seed, partial(traintape.record, path=folder / "trace.parquet", strict=True))


def run_case(case: Case, seed: int, record: Record) -> None:
    if case.ranks == 1:
        _run(case, seed, record)
        return
    # Forking saves each rank the import of PyTorch, but autograd's threads for a GPU do not survive it.
    method = "spawn" if torch.cuda.is_available() else "fork"
    with tempfile.TemporaryDirectory() as folder:
        arguments = (case, seed, record, Path(folder, "store").as_uri())
        torch.multiprocessing.start_processes(_run_rank, arguments, nprocs=case.ranks, start_method=method)


def _run_rank(rank: int, case: Case, seed: int, record: Record, store: str) -> None:
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(case.ranks), GLOO_SOCKET_IFNAME=loopback)
    dist.init_process_group("gloo", store, timedelta(seconds=120), world_size=case.ranks, rank=rank)
    _run(case, seed, record)
    dist.barrier()
    dist.destroy_process_group()


def _run(case: Case, seed: int, record: Record) -> None:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # The models are too small to gain from more.
    torch.manual_seed(seed)
    try:
        with warnings.catch_warnings():
            for message in EXPECTED_WARNINGS:
                warnings.filterwarnings("ignore", message)
            case.run(record)
    finally:
        torch.set_num_threads(threads)
