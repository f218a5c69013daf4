"""Trains with Accelerate, accumulating two batches a step, and prints its weights."""

import sys

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from torch.utils.data import DataLoader

from classify import data, digest, network

torch.manual_seed(0)
accelerator, model = Accelerator(gradient_accumulation_steps=2, cpu=True), network()
model, optimizer, loader = accelerator.prepare(model, torch.optim.Adam(model.parameters()), DataLoader(data(128), 8))
for inputs, labels in loader:
    with accelerator.accumulate(model):
        accelerator.backward(F.cross_entropy(model(inputs), labels))
        optimizer.step()
        optimizer.zero_grad()
sys.stdout.write(f"{digest(model.parameters())}\n")
accelerator.end_training()
