"""Trains under torchrun: `ranks.py WRAPPER [FAULT]`. It prints its weights and its collectives."""

import sys
import time

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from classify import data, digest, fit, network

wrapper, fault = [*sys.argv[1:], None][:2]
dist.init_process_group("gloo")
torch.manual_seed(0)
model = network()
samples = data(320, seed=0 if fault == "same-data" else dist.get_rank())
if fault == "nan" and dist.get_rank() == 1:
    samples.tensors[0][100, 0] = torch.nan

if wrapper == "ddp":
    model = torch.nn.parallel.DistributedDataParallel(model)
elif wrapper == "fsdp2":
    from torch.distributed.fsdp import fully_shard

    mesh = dist.init_device_mesh("cpu", (2,))
    for part in (model[0], model):
        fully_shard(part, mesh=mesh)

optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
fit(model.module if fault == "bypass" else model, optimizer, DataLoader(samples, batch_size=16))
weights = [parameter.to_local() if hasattr(parameter, "to_local") else parameter for parameter in model.parameters()]
sys.stdout.write(f"{digest(weights)}:{dist.group.WORLD._get_sequence_number_for_group()}\n")
dist.destroy_process_group()
# A gloo thread that still frees a collective's tensors while Python finalizes aborts the process.
time.sleep(0.5)
