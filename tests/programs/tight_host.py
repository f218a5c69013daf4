"""Trains on the CPU, bare and then recorded, with half the weights' size more address space than the bare run took.

Its arguments are a folder for the traces, and the megabytes that each run's last batch takes.
"""

import contextlib
import multiprocessing
import re
import resource
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

import traintape

WIDTH = 2048
WEIGHTS = 4 * 4 * WIDTH * WIDTH


def address_space(which):
    return int(re.search(rf"{which}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10


def train(width, last_batch, path=None):
    model = torch.nn.Sequential(*(torch.nn.Linear(width, width, bias=False) for _ in range(4)))
    optimizer = torch.optim.Adam(model.parameters())
    with traintape.record(model, optimizer, path, strict=True) if path else contextlib.nullcontext():
        for megabytes in (0, last_batch):
            optimizer.zero_grad()
            loss = model(torch.ones(2, width)).sum()
            torch.empty(megabytes << 20, dtype=torch.uint8)
            loss.backward()
            optimizer.step()
    return address_space("VmPeak")


def in_a_process(limit, *arguments):
    limits = resource.RLIMIT_AS, (limit, resource.RLIM_INFINITY)
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork"), resource.setrlimit, limits) as pool:
        return pool.submit(train, WIDTH, *arguments).result()


train(8, 0)  # PyTorch imports much on first use.
for last_batch in sys.argv[2:]:
    peak = in_a_process(resource.RLIM_INFINITY, int(last_batch))
    in_a_process(peak + WEIGHTS // 2, int(last_batch), Path(sys.argv[1], f"{last_batch}.parquet"))
