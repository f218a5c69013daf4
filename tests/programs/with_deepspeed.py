"""Trains under DeepSpeed's ZeRO, and prints its weights."""

import sys

import deepspeed
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

from classify import data, digest, network

torch.distributed.init_process_group("gloo")
torch.manual_seed(0)
model = network()
config = {"train_micro_batch_size_per_gpu": 16, "zero_optimization": {"stage": 2, "reduce_bucket_size": 1000}}
engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.Adam(model.parameters(), lr=0.01), config=config)
for inputs, labels in DataLoader(data(320, seed=torch.distributed.get_rank()), batch_size=16):
    engine.backward(F.cross_entropy(engine(inputs), labels))
    engine.step()
sys.stdout.write(f"weights:{digest(model.parameters())}\n")
