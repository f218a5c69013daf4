"""Trains plainly, and then under a small library that keeps parameters and gradients in one flat buffer, as ZeRO does.

The recorder knows that library only through the one file in `new_integration`.
"""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import traintape
import traintape._integrations
from classify import data, network


class Engine(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.inner, self.flat = model, nn.Parameter(nn.utils.parameters_to_vector(model.parameters()).detach())
        nn.utils.vector_to_parameters(self.flat.detach(), model.parameters())
        for parameter in model.parameters():
            parameter.register_post_accumulate_grad_hook(self.move_gradient)

    def move_gradient(self, parameter):
        if self.flat.grad is None:
            self.flat.grad = torch.zeros_like(self.flat)
        self.flat.grad[parameter.storage_offset() :][: parameter.numel()] += parameter.grad.flatten()
        parameter.grad = None

    def forward(self, inputs):
        return self.inner(inputs)

    def report(self, name, value):
        pass


traintape._integrations.__path__.append(str(Path(__file__).with_name("new_integration")))
for name in ("plain", "flat"):
    torch.manual_seed(0)
    model = network() if name == "plain" else Engine(network())
    optimizer = torch.optim.SGD(model.parameters() if name == "plain" else [model.flat], lr=0.1)
    with traintape.record(model, None if name == "flat" else optimizer, f"{name}.parquet", strict=True, probe=True):
        for number, (inputs, labels) in enumerate(DataLoader(data(96), batch_size=16)):
            F.cross_entropy(model(inputs), labels).backward()
            if number % 2:
                optimizer.step()
                optimizer.zero_grad()
        if name == "flat":
            model.report("done", 1.0)
