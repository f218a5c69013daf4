"""Holds the Triton kernels against torch ops, before they are trusted with a run."""

import contextlib
import math
import time

import torch
from torch import Tensor

from traintape._measure.transfer import Outbox
from traintape._native import Reading


def _tensors(device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    """Several blocks with ragged ends, zeros, and values that are not finite. No generator is used."""
    waves = [torch.arange(size, device=device, dtype=torch.float32).sin() for size in (10_001, 37)]
    spoilt = waves[0].masked_fill(waves[0] > 0.99, math.nan).masked_fill(waves[0] < -0.99, -math.inf)
    return [tensor.to(dtype) for tensor in (spoilt, (waves[1] * 50).relu())]


def _agree(left: Reading, right: Reading) -> bool:
    found, expected = dict(left.statistics() or ()), dict(right.statistics() or ())
    size = expected.get("mean_abs", 0)
    return bool(found) and all(
        math.isclose(found[name], value, rel_tol=1e-4, abs_tol=1e-4 * size) for name, value in expected.items()
    )


def kernels_agree(device: torch.device, dtype: torch.dtype) -> bool:
    """It runs on a stream of its own, so that it waits for none of the program's work."""
    with torch.cuda.stream(torch.cuda.Stream(device)) if device.type == "cuda" else contextlib.nullcontext():
        tensors, outbox = _tensors(device, dtype), Outbox(device)
        snapshots = [tensor.nan_to_num(0, 0, 0) / 2 for tensor in tensors]
        changes = [tensor.float() - snapshot.float() for tensor, snapshot in zip(tensors, snapshots, strict=True)]
        found = (
            outbox.fused_moments(tensors[:1]) + outbox.fused_moments(tensors) + outbox.fused_moments(tensors, snapshots)
        )
        found += [outbox.moments(snapshot, of=snapshot) for snapshot in snapshots]
        expected = [
            outbox.moments(tensor, of=tensor) for tensor in (tensors[0], *tensors, *tensors, *changes, *tensors)
        ]
        batch = tensors[0][:10_000].view(2, -1)
        samples = outbox.fused_samples(batch), outbox.samples(batch)
        outbox.send()
    while not outbox.receive():
        time.sleep(0.001)
    return all(map(_agree, found, expected)) and samples[0].fingerprints() == samples[1].fingerprints()
