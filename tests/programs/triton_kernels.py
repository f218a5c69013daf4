"""Runs under Triton's interpreter: trains with the fused kernels in the CPU kernel's place, and prints its launches."""

import collections
import json
import sys

import torch

import traintape
from harness import batches, fit, mlp
from traintape import _native
from traintape._measure import kernels
from traintape._measure.meter import Meter

launches = collections.Counter()


def train(path):
    torch.manual_seed(0)
    model = mlp(torch.nn.BatchNorm1d(32), torch.nn.Linear(32, 200), torch.nn.Tanh(), torch.nn.Linear(200, 32))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with traintape.record(model, optimizer, path, strict=True):
        fit(model, optimizer, batches(1))
        launches.clear()
        fit(model, optimizer, batches(2, first=1))


train(sys.argv[1])
Meter.fused_on, Meter.reads_in_place = ("cpu",), False
_native.read = _native.read_samples = lambda _: None
_native.read_all = _native.read_updates = lambda tensors, *_: [None] * len(tensors)
for name in ("reduce_one", "reduce_many", "fingerprint"):
    getattr(kernels, name).add_pre_run_hook(lambda *_, name=name, **__: launches.update([name]))
train(sys.argv[2])
print(json.dumps(launches))
