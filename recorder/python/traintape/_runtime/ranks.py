"""A distributed run's files, its id and its key, agreed on without a collective."""

import hashlib
import itertools
import os
import secrets
from pathlib import Path

import torch.distributed as dist

from traintape import _native, _torch
from traintape._runtime.options import Options

_recordings = itertools.count()
_JOB_VARIABLES = ("TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT", "MASTER_ADDR", "MASTER_PORT", "SLURM_JOB_ID")


def _rank() -> int | None:
    """None outside a distributed run."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank() if dist.get_world_size() > 1 else None
    rank, size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    return int(rank) if rank.isdigit() and size.isdigit() and int(size) > 1 else None


def _agreed(run: str | None, earlier: str | None, path: Path) -> tuple[str, str | None]:
    """The run's id, and the key to its fingerprints. Without a store, the ranks find that in each other's files."""
    number = next(_recordings)
    get_store = _torch.get_default_store
    if get_store is not None and dist.is_initialized():
        own = run or earlier or secrets.token_hex(8)
        proposal = f"{_native.key_of(own, path) or secrets.token_hex(16)} {own}"
        # The first rank to come leaves its proposal, and nobody waits for anybody.
        key, _, first = get_store().compare_set(f"traintape/run/{number}", "", proposal).decode().partition(" ")
        return run or first, key
    is_one_machine = os.environ.get("LOCAL_WORLD_SIZE") == os.environ.get("WORLD_SIZE")
    job = [number, os.getppid() if is_one_machine else 0, *map(os.environ.get, _JOB_VARIABLES)]
    return run or earlier or hashlib.blake2b(repr(job).encode(), digest_size=8).hexdigest(), None


def place(path: Path, options: Options) -> tuple[Path, str | None, int, str | None]:
    """This process's file, its run's id, its rank, and the ranks' key."""
    rank = _rank()
    if rank is None:
        return path, options.run_id, 0, None
    path = path.with_name(f"{path.stem}.rank{rank}{path.suffix}")
    run, key = _agreed(options.run_id, _native.run_at(path) if options.start_step else None, path)
    return path, run, rank, key
