"""Trains and probes on a stand-in for each backend, writes the traces to a folder, and prints what it saw as JSON."""

import json
import sys
from pathlib import Path

import torch
from torch import nn

import simulated_device
import stand_ins
import traintape
from harness import batches, mlp
from simulated_device import OnDevice


class Noise(nn.Module):
    def __init__(self, generator):
        super().__init__()
        # As a device's own generator, it is not among what the model can reach.
        self.draw = generator.get_state, generator.set_state

    def forward(self, x):
        generator = torch.Generator().set_state(self.draw[0]())
        noise = OnDevice(torch.rand(x.shape, generator=generator))
        self.draw[1](generator.get_state())
        return x * noise


def checks_restore(generator):
    model, [(images, _)] = stand_ins.move(mlp(Noise(generator))), batches(1)
    before = generator.get_state()
    assert traintape.check_gradient_flow(model, OnDevice(images))
    is_restored = torch.equal(generator.get_state(), before)
    model(OnDevice(images))
    return is_restored and not torch.equal(generator.get_state(), before)


folder, results = Path(sys.argv[1]), {}
simulated_device.train(lambda tensor: tensor, folder / "host.parquet")
for kind in stand_ins.KINDS:
    _, generator = stand_ins.become(kind)
    simulated_device.seen.update(blocking=[], copies=[], waits=0)
    seen = simulated_device.train(OnDevice, folder / f"{kind}.parquet")
    results[kind] = {**seen, "blocking": seen["blocking"][:], "restores": kind == "bare" or checks_restore(generator)}
print(json.dumps(results))
