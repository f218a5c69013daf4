"""Trains models in a pool of threads, each freeing and resizing its own tensors all the time."""

import sys
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import nn


def trial(seed):
    generator = torch.Generator().manual_seed(seed)
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))
    model.register_buffer("scratch", torch.zeros(1))
    for parameter in model.parameters():
        parameter.detach().normal_(std=0.3, generator=generator)
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(50):
        x = torch.randn(16, 8, generator=generator)
        loss = nn.functional.mse_loss(model(x), x[:, :1])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        model.scratch.resize_(1000 * step).zero_()
    return loss.item()


torch.set_num_threads(1)
sys.setswitchinterval(1e-5)
print("losses", list(ThreadPoolExecutor(3).map(trial, range(4))))
