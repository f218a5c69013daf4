"""Unrolls a cell on a thread with a small stack, where a few thousand steps do what 50,000 do on the usual one."""

import contextlib
import sys
import threading

import torch
from torch import nn

import traintape

LENGTH = 2000


def unroll(cell):
    hidden, total = torch.ones(1, 2), 0
    for _ in range(LENGTH):
        hidden = cell(hidden)
        total = total + nn.functional.mse_loss(hidden, torch.zeros(1, 2))
    return total


def train():
    cell = nn.Linear(2, 2)
    optimizer = torch.optim.SGD(cell.parameters(), lr=1e-6)
    with traintape.record(cell, optimizer, strict=True) if sys.argv[1:] else contextlib.nullcontext():
        for _ in range(2):
            optimizer.zero_grad()
            unroll(cell).backward()
            optimizer.step()
        without_backward = unroll(cell)
    del without_backward  # It has outlived the recording.
    print("weights", cell.weight.tolist())


torch.manual_seed(0)
torch.optim.SGD([torch.ones(1)])  # Its imports need more stack.
threading.stack_size(256 << 10)
thread = threading.Thread(target=train)
thread.start()
thread.join()
