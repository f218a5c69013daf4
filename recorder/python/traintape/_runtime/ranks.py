"""A distributed run's files, its id and its key, agreed on without a collective."""

import hashlib
import itertools
import os
import secrets
from pathlib import Path
from typing import Any

import torch.distributed as dist

from traintape import _native, _torch
from traintape._runtime.options import Options

_recordings = itertools.count()
_JOB_VARIABLES = ("TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT", "MASTER_ADDR", "MASTER_PORT", "SLURM_JOB_ID")
#: What tells one start of an MPI job from another: under PMIx, older Open MPI, Intel MPI, Cray's PALS and srun.
_START_VARIABLES = ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "I_MPI_HYDRA_UUID", "PALS_APID", "SLURM_STEP_ID")
#: The number of ranks on this machine and in all, under torchrun and under MPICH.
_SIZE_VARIABLES = {"LOCAL_WORLD_SIZE": "WORLD_SIZE", "MPI_LOCALNRANKS": "PMI_SIZE"}


def rank() -> int | None:
    """None outside a distributed run."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank() if dist.get_world_size() > 1 else None
    own, size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    return int(own) if own.isdigit() and size.isdigit() and int(size) > 1 else None


def _shared_store() -> Any:
    """None also under the MPI backend, whose store is a placeholder that raises when it is used."""
    get_store = _torch.get_default_store
    return get_store() if get_store is not None and dist.is_initialized() and dist.get_backend() != "mpi" else None


def _job() -> list[object]:
    """What all ranks of a job have in common. They have the same parent process only if they are on one machine."""
    variables = os.environ
    has_mpi_launcher = "WORLD_SIZE" not in variables  # Torchrun may be started separately on each machine.
    start = list(map(variables.get, _START_VARIABLES)) if has_mpi_launcher else []
    sizes_agree = (variables[own] == variables.get(total) for own, total in _SIZE_VARIABLES.items() if own in variables)
    is_one_machine = next(sizes_agree, has_mpi_launcher and not any(start))
    return [os.getppid() if is_one_machine else 0, *start, *map(variables.get, _JOB_VARIABLES)]


def _agreed(run: str | None, earlier: str | None, path: Path) -> tuple[str, str | None]:
    """The run's id, and the key to its fingerprints. Without a store, the ranks find that in each other's files."""
    number = next(_recordings)
    if (store := _shared_store()) is not None:
        own = run or earlier or secrets.token_hex(8)
        proposal = f"{_native.key_of(own, path) or secrets.token_hex(16)} {own}"
        # The first rank to come leaves its proposal, and nobody waits for anybody.
        key, _, first = store.compare_set(f"traintape/run/{number}", "", proposal).decode().partition(" ")
        return run or first, key
    return run or earlier or hashlib.blake2b(repr([number, *_job()]).encode(), digest_size=8).hexdigest(), None


def place(path: Path, options: Options) -> tuple[Path, str | None, int, str | None]:
    """This process's file, its run's id, its rank, and the ranks' key."""
    if (own := rank()) is None:
        return path, options.run_id, 0, None
    path = path.with_name(f"{path.stem}.rank{own}{path.suffix}")
    run, key = _agreed(options.run_id, _native.run_at(path) if options.start_step else None, path)
    return path, run, own, key
