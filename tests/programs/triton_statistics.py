"""Runs under Triton's interpreter: holds each fused kernel against float64 and the CPU kernel."""

import torch
from test_statistics import TENSORS, assert_right, noise

from traintape import _native
from traintape._measure import fused, trial
from traintape._measure.transfer import Outbox

CPU = torch.device("cpu")
outbox = Outbox(CPU)
cases = TENSORS | {"a mean 100 times the spread": noise(300, 100) + 100, "3e38": noise(5000).clamp(-3, 3) * 1e38}
plain = [tensor for tensor in cases.values() if not tensor.is_neg()]
served = [tensor for tensor in plain if tensor.dtype in fused.DTYPES and fused.is_dense(tensor)]
assert len(served) == 11

for tensor in served:
    assert_right(dict(outbox.fused_moments([tensor])[0].statistics()), tensor)
for tensor in plain:
    same_bits = tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor
    assert outbox.fused_samples(tensor).fingerprints() == _native.read_samples(same_bits).fingerprints()
for dtype in fused.DTYPES:
    assert trial.kernels_agree(CPU, dtype)
    weights = [noise(size).to(dtype) for size in (1, 4096, 9000, 70)]
    snapshots = [(weight * 0.75).to(dtype) for weight in weights]
    changes = [weight.double() - snapshot.double() for weight, snapshot in zip(weights, snapshots, strict=True)]
    for reading, tensor in zip(outbox.fused_moments(weights, snapshots), weights + changes, strict=True):
        assert_right(dict(reading.statistics()), tensor)
    assert all(map(torch.equal, weights, snapshots))
