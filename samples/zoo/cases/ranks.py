"""rank-divergence and rank-duplicate-data. Each case runs in two processes, which start from the same seed."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DistributedSampler

from zoo.case import fault, healthy
from zoo.loop import Batch, Run, forever

STEPS = 40


def sharded(run: Run, rank: int | None = None) -> Callable[[], Iterable[Batch]]:
    sampler = DistributedSampler(range(run.train.size), rank=rank, seed=torch.initial_seed())
    loader, numbers = run.loader(sampler=sampler), itertools.count()

    def epoch() -> Iterable[Batch]:
        sampler.set_epoch(next(numbers))
        return loader

    return epoch


def fit_replicas(run: Run, epoch: Callable[[], Iterable[Batch]], **changes: Any) -> None:
    run.model = DistributedDataParallel(run.model)
    run.fit(epoch=epoch, steps=STEPS, **changes)


def fit_averaging_by_hand(run: Run) -> None:
    def update(loss: Tensor) -> None:
        run.optimizer.zero_grad()
        (loss / dist.get_world_size()).backward()
        for weight in run.model.parameters():
            dist.all_reduce(weight.grad)
        run.optimizer.step()

    run.fit(epoch=sharded(run), update=update, steps=STEPS)


@fault("rank-divergence", "mlp transformer-sgd", "cnn-sgd rnn", ranks=2, quick=True)
def wrapper_bypassed(run: Run) -> None:
    """Calling `model.module` leaves the gradients unreduced."""
    fit_replicas(run, sharded(run), loss=lambda x, y: run.compare(run.model.module(x), y))


@fault("rank-divergence", "cnn", "transformer", ranks=2, onset=20)
def rate_decays_on_one_rank(run: Run) -> None:
    if dist.get_rank() == 0:
        run.events[20] = lambda: run.set_rate(run.lr / 10)
    fit_replicas(run, sharded(run))


@fault("rank-divergence", "rnn", "mlp", ranks=2)
def first_weights_not_broadcast(run: Run) -> None:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(torch.initial_seed() + 100 + dist.get_rank())
        run.rebuild()
    fit_averaging_by_hand(run)


@fault("rank-duplicate-data", "mlp transformer-sgd", "cnn-sgd rnn", ranks=2, quick=True)
def no_distributed_sampler(run: Run) -> None:
    fit_replicas(run, run.epoch)


@fault("rank-duplicate-data", "cnn", "transformer", ranks=2)
def every_sampler_is_rank_zero(run: Run) -> None:
    epoch = sharded(run, rank=0)
    torch.manual_seed(torch.initial_seed() + 100 + dist.get_rank())  # So dropout differs, and with it the losses.
    fit_replicas(run, epoch)


@healthy("rank-divergence rank-duplicate-data", "cnn transformer-sgd", "mlp rnn-sgd", ranks=2, quick=True)
def data_parallel(run: Run) -> None:
    fit_replicas(run, sharded(run))


@healthy("rank-divergence", "cnn-sgd", "mlp-sgd", ranks=2)
def each_rank_has_its_own_buffers(run: Run) -> None:
    fit_averaging_by_hand(run)


@healthy("rank-divergence", "mlp", "cnn", ranks=2)
def fully_sharded(run: Run) -> None:
    fully_shard(run.model, mesh=init_device_mesh("cpu", (2,)))
    run.fit(epoch=sharded(run), steps=STEPS)


@healthy("rank-duplicate-data rank-divergence", "mlp", "cnn", ranks=2)
def tensor_parallel(run: Run) -> None:
    block = nn.Sequential(nn.Linear(run.width, 64), nn.GELU(), nn.Linear(64, run.width))
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    run.model.neck.append(parallelize_module(block, init_device_mesh("cpu", (2,)), plan))
    run.fit(steps=STEPS)


@healthy("rank-duplicate-data rank-divergence", "cnn", "transformer", ranks=2)
def pipeline_stages(run: Run) -> None:
    """Both ranks read the same batches: the first for their inputs, the second for their targets."""
    first = dist.get_rank() == 0
    parts = list(run.model.named_children())
    stage = nn.Sequential()
    for name, part in parts[:-1] if first else parts[-1:]:
        stage.add_module(name, part)
    loader = run.loader(shuffle=True, generator=torch.Generator().manual_seed(torch.initial_seed()))
    optimizer = run.make_optimizer(stage.parameters())
    with run.record(stage, optimizer):
        for x, y in itertools.islice(forever(lambda: loader), STEPS):
            optimizer.zero_grad()
            received = torch.empty(len(x), run.width)
            if first:
                features = stage(x)
                dist.send(features.detach(), 1)
                dist.recv(received, 1)
                features.backward(received)
            else:
                dist.recv(received, 0)
                run.compare(stage(received.requires_grad_()), y).backward()
                dist.send(received.grad, 0)
            optimizer.step()
