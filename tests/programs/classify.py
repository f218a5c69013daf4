"""An ordinary script that knows nothing of traintape. Its first argument picks a way to train."""

import hashlib
import os
import sys
import threading
import time

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.set_num_threads(1)


def data(count=64, seed=0):
    inputs = torch.randn(count, 8, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(inputs, (inputs[:, 0] > 0).long())


def network():
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Dropout(0.1), nn.Linear(16, 2))


def fit(model, optimizer, loader=None):
    for inputs, labels in loader or DataLoader(data(), batch_size=16, shuffle=True):
        optimizer.zero_grad()
        F.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
    return model


def digest(tensors):
    return hashlib.sha256(b"".join(tensor.detach().numpy().tobytes() for tensor in tensors)).hexdigest()


def plain(context=None):
    model = network()
    workers = {"num_workers": 2, "multiprocessing_context": context} if context else {}
    return fit(
        model, torch.optim.Adam(model.parameters()), DataLoader(data(), 16, shuffle=True, **workers)
    ).parameters()


def compiled():
    model = torch.compile(network(), backend="aot_eager", fullgraph=True)
    return fit(model, torch.optim.Adam(model.parameters())).parameters()


def several():
    teacher, encoder, head = network().requires_grad_(False), network(), nn.Linear(2, 2)
    optimizer = torch.optim.Adam([*encoder.parameters(), *head.parameters()])
    return [fit(lambda x: head(encoder(x)) + teacher(x), optimizer) and head.weight]


def replaced():
    model = network()
    optimizer = torch.optim.Adam(model.parameters())
    fit(model, optimizer)
    model[3] = nn.Linear(16, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    fit(model, optimizer)
    second = network()
    return fit(second, torch.optim.Adam(second.parameters())).parameters()


class Sized(nn.Module):
    """Calls a part of itself while it is being built, and is never called as a whole."""

    def __init__(self):
        super().__init__()
        body = network()
        width = body(torch.zeros(1, 8)).shape[1]
        self.body, self.head = body, nn.Linear(width, 2)


def in_parts():
    model = Sized()
    fit(lambda x: model.head(model.body(x)), torch.optim.Adam(model.parameters()))
    return model.parameters()


def by_hand(is_module="yes"):
    model, slope = network(), torch.zeros(8, 2, requires_grad=True)
    parameters = list(model.parameters()) if is_module == "yes" else [slope]
    for inputs, labels in DataLoader(data(), batch_size=16):
        F.cross_entropy(model(inputs) if is_module == "yes" else inputs @ slope, labels).backward()
        for parameter in parameters:
            parameter.data -= 0.1 * parameter.grad
            parameter.grad = None
    return parameters


def failing(how):
    plain()
    sys.exit(3) if how == "exit" else network()(torch.ones(1))


def inference():
    with torch.no_grad():
        return [network()(torch.ones(1, 8))]


def one_rank(rank, store, last_act):
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(network())
    fit(model, torch.optim.Adam(model.parameters()), DataLoader(data(seed=rank), batch_size=16))
    if last_act and rank == 1:
        sys.exit(3) if last_act == "exit" else model.module(torch.ones(1, 7))
    elif last_act:
        torch.distributed.barrier()
    if rank == 0:
        print(digest(model.parameters()), flush=True)
    torch.distributed.destroy_process_group()
    # A gloo thread that still frees a collective's tensors while Python finalizes aborts the process.
    time.sleep(0.5)


def children(method, last_act=None):
    store = os.path.abspath(f"store-{os.getpid()}")
    torch.multiprocessing.start_processes(one_rank, (store, last_act), nprocs=2, start_method=method)
    return []


def in_a_worker(done):
    plain()
    done.set()
    threading.Event().wait()


def pool():
    """Leaving the block sends SIGTERM to a worker that is still busy."""
    context = torch.multiprocessing.get_context("fork")
    done = context.Event()
    with context.Pool(1, in_a_worker, (done,)):
        done.wait()
    return []


if __name__ == "__main__":
    torch.manual_seed(0)
    print(digest(globals()[sys.argv[1]](*sys.argv[2:])))
