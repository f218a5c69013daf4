"""Trains for 20 steps, and hangs within the next."""

import sys
import threading

import torch

import traintape

model = torch.nn.Linear(4, 2)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
with traintape.record(model, optimizer, sys.argv[1]):
    for step in range(100):
        loss = model(torch.randn(8, 4)).square().mean()
        if step == 20:
            print("hanging", flush=True)
            threading.Event().wait()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
