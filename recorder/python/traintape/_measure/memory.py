"""How much memory a device has left. No query here waits for the device."""

import contextlib

import torch

from traintape import _native
from traintape._measure.backends import Backend, backend_of


def is_out_of_memory(error: BaseException) -> bool:
    """The CPU's and MPS's allocators raise a plain `RuntimeError`."""
    message = str(error).lower()
    is_typed = isinstance(error, MemoryError | torch.cuda.OutOfMemoryError)
    return is_typed or any(words in message for words in ("out of memory", "allocate memory", "not enough memory"))


def allocated_and_reserved(backend: Backend) -> tuple[int, int]:
    """In bytes. `memory_allocated` and its like first flatten and sort some hundred other statistics."""
    if statistics := backend.call("memory_stats_as_nested_dict"):
        return statistics["allocated_bytes"]["all"]["current"], statistics["reserved_bytes"]["all"]["current"]
    allocated = backend.call("memory_allocated") or 0
    return allocated, backend.call("memory_reserved") or allocated


def _free_on(backend: Backend) -> int | None:
    if backend.has("recommended_max_memory"):
        return int(backend.call("recommended_max_memory") - backend.call("current_allocated_memory"))
    if not backend.has("mem_get_info"):
        return None
    free, total = backend.call("mem_get_info")
    allocated, reserved = allocated_and_reserved(backend)
    allowed = total * (backend.call("get_per_process_memory_fraction") or 1)
    # What PyTorch has cached is free to this process too.
    return int(min(free + reserved - allocated, allowed - allocated))


def free_bytes(device: torch.device) -> int | None:
    """None if the system does not tell."""
    if device.type == "cpu":
        return _native.free_host_bytes()
    with contextlib.suppress(RuntimeError):  # Some drivers lack the query.
        return _free_on(backend_of(device))
    return None


def has_room(device: torch.device, size: int) -> bool:
    """Where the system does not tell, an allocation that is freed at once does."""
    if (free := free_bytes(device)) is not None:
        return free >= size
    try:
        torch.empty(size, dtype=torch.uint8, device=device)
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        return False
    return True
