"""Resumes in mid-epoch on a simulated device, with a loader that is read one batch ahead."""

import itertools
import json
import sys

import torch

import simulated_device
import traintape
from simulated_device import OnDevice

data = [(number + 0.1 * torch.rand(16, 3), torch.full((16, 1), -float(number)), torch.rand(16)) for number in range(13)]
model, trained_on = torch.nn.Linear(3, 1), []
for name, parameter in list(model.named_parameters()):
    setattr(model, name, torch.nn.Parameter(OnDevice(parameter.detach())))
optimizer = torch.optim.SGD(model.parameters(), 1e-4)
with traintape.record(model, optimizer, sys.argv[1], strict=True):
    loader = torch.utils.data.DataLoader(data, None)
    for (x, y, _), _ in itertools.pairwise(itertools.islice(loader, 5, None)):
        trained_on.append(int(x[0, 0]))
        torch.nn.functional.mse_loss(model(OnDevice(x)), OnDevice(y)).backward()
        optimizer.step()
    print(json.dumps([trained_on, simulated_device.seen["blocking"]]))
