"""Trains on simulated devices with a budget just above the bare run's peak, and prints what happened as JSON."""

import contextlib
import gc
import json
import sys
import warnings
from pathlib import Path

import torch
from torch import nn

import stand_ins
import traintape
from harness import bits
from simulated_device import OnDevice

WIDTH, LAYERS = 256, 2
WEIGHTS = 4 * WIDTH * WIDTH * LAYERS
#: Each step's batch size, and whether an optimizer makes the steps.
RUNS = {
    "optimizer state": ([2, 2], True),
    "activations": ([1024, 1024], True),
    "longer batch": ([2, 2, 1024], True),
    "by hand": ([2, 1024], False),
}


def train(sizes, has_optimizer, path=None):
    torch.manual_seed(0)
    layers = [layer for _ in range(LAYERS) for layer in (nn.Linear(WIDTH, WIDTH, bias=False), nn.Tanh())]
    model = stand_ins.move(nn.Sequential(*layers), lambda weight: OnDevice(weight.clone()))
    optimizer = torch.optim.Adam(model.parameters()) if has_optimizer else None
    with traintape.record(model, optimizer, path, strict=True) if path else contextlib.nullcontext():
        for size in sizes:
            model.zero_grad()
            model(OnDevice(torch.randn(size, WIDTH))).square().mean().backward()
            if has_optimizer:
                optimizer.step()
            else:
                with torch.no_grad():
                    for weight in model.parameters():
                        weight.sub_(weight.grad)
    return bits([weight.held for weight in model.parameters()])


def compare(kind, run, slack):
    gc.collect()
    memory, _ = stand_ins.become(kind)
    bare, path = train(*RUNS[run]), Path(sys.argv[1]) / f"{kind} {run} {slack}.parquet"
    stand_ins.become(kind, memory.peak + slack * WEIGHTS)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        assert train(*RUNS[run], path) == bare
    return {"trace": str(path), "warnings": [str(own.message) for own in said]}


cases = [("cuda", run, 0.25) for run in RUNS] + [(kind, "optimizer state", 0.25) for kind in ("mps", "xpu", "bare")]
cases += [("mps", "longer batch", 0.25), ("bare", "longer batch", 0.25), ("cuda", "optimizer state", 1000)]
print(json.dumps({" ".join(map(str, case)): compare(*case) for case in cases}))
