"""Trains one model in many parallel ways, under torchrun: `sharded.py MODE CASE...`.

In the mode "plain" it knows nothing of traintape. In the mode "compared" it runs each case bare and then recorded, into
a folder of the case's name. For each run it prints the losses, a digest of the weights and the count of collectives.
"""

import contextlib
import functools
import json
import os
import sys
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from classify import digest

STEPS, BATCH, TOKENS, WIDTH, CLASSES = 12, 16, 8, 12, 6
CLIP = 0.5


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 18), nn.Linear(18, WIDTH)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(self.norm(x))))


class Network(nn.Module):
    """Has sizes that the ranks cannot split evenly, a frozen layer, an unused one, and a weight that two share."""

    def __init__(self):
        super().__init__()
        self.frozen, self.stem = nn.Linear(5, 7).requires_grad_(False), nn.Linear(7, WIDTH)
        self.blocks = nn.Sequential(Block(), Block())
        self.unused, self.mix, self.mix_again = nn.Linear(3, 3), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mix_again.weight = self.mix.weight
        self.head = nn.Linear(WIDTH, CLASSES)

    def forward(self, x):
        x = self.blocks(self.stem(self.frozen(x.to(self.frozen.weight.dtype))))
        return self.head(x + self.mix(x) + self.mix_again(x)).float()


def loader(seed=None, passes_per_step=1):
    seed = dist.get_rank() if seed is None else seed
    inputs = torch.randn(STEPS * BATCH, TOKENS, 5, generator=torch.Generator().manual_seed(seed))
    return DataLoader(
        TensorDataset(inputs, (inputs[..., :3].argmax(-1) + 3 * (inputs[..., 3] > 0))), BATCH // passes_per_step
    )


def loss_of(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def adam(model):
    """With two groups, if the parameters still have their names."""
    trained = [(name, own) for name, own in model.named_parameters() if own.requires_grad]
    groups = [[own for name, own in trained if name.endswith("bias") == is_bias] for is_bias in (False, True)]
    return torch.optim.Adam([{"params": group} for group in groups if group], lr=0.01)


def local(tensors):
    return [(own.to_local() if hasattr(own, "to_local") else own).detach().float() for own in tensors]


def fit(record, model, seed=None, clip=CLIP, scaler=None, no_sync=False, clears=True, context=contextlib.nullcontext):
    """With `no_sync`, it accumulates two passes."""
    optimizer, losses, count = adam(model), [], 2 if no_sync else 1
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
    with record(model, optimizer):
        for number, (inputs, labels) in enumerate(loader(seed, count)):
            is_last = number % count == count - 1
            with context() if is_last else model.no_sync():
                loss = loss_of(model(inputs), labels)
                if clears and number % count == 0:
                    optimizer.zero_grad()
                scaler.scale(loss / count).backward()
            losses.append(local([loss])[0].item())
            if is_last:
                scaler.unscale_(optimizer)
                if clip and hasattr(model, "clip_grad_norm_"):
                    model.clip_grad_norm_(clip)
                elif clip:
                    nn.utils.clip_grad_norm_(model.parameters(), clip)
                scaler.step(optimizer)
                scaler.update()
    return losses, local(model.parameters())


def ddp(record, **options):
    return fit(record, nn.parallel.DistributedDataParallel(Network(), find_unused_parameters=True), **options)


def fsdp1(record, strategy="FULL_SHARD", orig=False, dtype=None, scale=None, **options):
    from torch.distributed import fsdp
    from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

    network = Network()
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size() // 2, 2)) if "HYBRID" in strategy else None
    model = fsdp.FullyShardedDataParallel(
        network,
        sharding_strategy=fsdp.ShardingStrategy[strategy],
        auto_wrap_policy=fsdp.wrap.CustomPolicy(lambda own: isinstance(own, Block)),
        ignored_states=None if orig else [network.frozen],
        mixed_precision=dtype and fsdp.MixedPrecision(param_dtype=dtype),
        use_orig_params=orig,
        device_id=torch.device("cpu"),
        device_mesh=mesh,
    )
    scaler = scale and ShardedGradScaler("cpu", init_scale=scale)
    return fit(record, model, scaler=scaler, **options)


def zero(record, stage, settings=None, halves=False, is_direct=False, is_known=True, config=None):
    import deepspeed

    # DeepSpeed refuses float16 on processors that only emulate it.
    deepspeed.get_accelerator().is_fp16_supported = lambda: True
    count, model, losses = 2 if halves else 1, Network(), []
    config = {
        "train_micro_batch_size_per_gpu": BATCH // count,
        "gradient_accumulation_steps": count,
        "gradient_clipping": CLIP,
        "zero_force_ds_cpu_optimizer": False,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 1000, **(settings or {})},
        **(config or {}),
    }
    engine, optimizer, *_ = deepspeed.initialize(model=model, optimizer=adam(model), config=config)
    if not is_known:
        optimizer.__class__ = type("LaterOptimizer", (type(optimizer),), {})
    with record(engine, optimizer) if stage != 2 else record(model):
        for inputs, labels in loader(None, count):
            loss = loss_of(engine(inputs), labels)
            loss.backward() if is_direct else engine.backward(loss)
            engine.step()
            losses.append(loss.item())
    return losses, local(getattr(own, "ds_tensor", own) for own in model.parameters())


def deepspeed_pipeline(record):
    import deepspeed

    deepspeed.init_distributed("gloo")
    network = Network()
    layers = [network.frozen, network.stem, *network.blocks, Ending(network)]
    model = deepspeed.PipelineModule(layers, 2, loss_fn=loss_of, partition_method="uniform")
    config = {"train_micro_batch_size_per_gpu": BATCH // 4, "gradient_accumulation_steps": 4, "gradient_clipping": 0}
    engine, *_ = deepspeed.initialize(model=model, optimizer=adam(model), config=config)
    with record(model):
        batches = iter(loader(0, 4))
        losses = [engine.train_batch(batches).item() for _ in range(STEPS)]
    return losses, local(model.parameters())


def alone(record):
    """What the ways that split the model or the sequence must agree with."""
    return fit(record, Network(), seed=0, clip=None)


def tensor_parallel(record):
    from torch.distributed.tensor import parallel

    plan = {"blocks.*.up": parallel.ColwiseParallel(), "blocks.*.down": parallel.RowwiseParallel()}
    plan["head"] = parallel.ColwiseParallel(use_local_output=False)
    model = parallel.parallelize_module(Network(), dist.init_device_mesh("cpu", (2,)), plan)
    return fit(record, model, seed=0, clip=None, context=parallel.loss_parallel)


def context_parallel(record):
    from torch.distributed.tensor import experimental

    mesh = dist.init_device_mesh("cpu", (2,))
    model, losses = nn.parallel.DistributedDataParallel(Network(), find_unused_parameters=True), []
    optimizer = adam(model)
    with record(model, optimizer):
        for inputs, labels in loader(0):
            with experimental.context_parallel(mesh, buffers=[inputs, labels], buffer_seq_dims=[1, 1]):
                loss = loss_of(model(inputs), labels)
                loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
    return losses, local(model.parameters())


class Ending(nn.Module):
    def __init__(self, network):
        super().__init__()
        self.mix, self.mix_again, self.head = network.mix, network.mix_again, network.head

    def forward(self, x):
        return self.head(x + self.mix(x) + self.mix_again(x))


def pipeline(record, schedule, stages_per_rank=1):
    """With one stage for each rank, both stages have a block of the name "2"."""
    from torch.distributed import pipelining

    network, rank, losses = Network(), dist.get_rank(), []
    pieces = [nn.Sequential(network.frozen, network.stem), *network.blocks, Ending(network)]
    if stages_per_rank == 1:
        pieces = [nn.Sequential(*pieces[0], pieces[1]), nn.Sequential(nn.Identity(), nn.Identity(), *pieces[2:])]
    own = {number: piece for number, piece in enumerate(pieces) if number % 2 == rank}
    stages = [
        pipelining.PipelineStage(piece, number, len(pieces), torch.device("cpu")) for number, piece in own.items()
    ]
    schedule = getattr(pipelining, schedule)(stages if stages[1:] else stages[0], 4, loss_fn=loss_of)
    model = nn.ModuleDict({f"stage{number}": piece for number, piece in own.items()}) if stages[1:] else own[rank]
    optimizer = adam(model)
    with record(model, optimizer):
        for inputs, labels in loader(0):
            parts = []
            optimizer.zero_grad()
            schedule.step(inputs) if rank == 0 else schedule.step(target=labels, losses=parts)
            optimizer.step()
            losses += [part.item() for part in parts]
    return losses, local(model.parameters())


def pipeline_by_hand(record):
    network, rank, losses = Network(), dist.get_rank(), []
    stages = [
        nn.Sequential(network.frozen, network.stem, network.blocks[0]),
        nn.Sequential(network.blocks[1], Ending(network)),
    ]
    model, message = stages[rank], torch.empty(BATCH, TOKENS, WIDTH)
    optimizer = adam(model)
    with record(model, optimizer):
        for inputs, labels in loader(0):
            optimizer.zero_grad()
            if rank == 0:
                dist.send((output := model(inputs)).detach(), 1)
                dist.recv(message, 1)
                output.backward(message)
            else:
                dist.recv(message, 0)
                loss = loss_of(model(received := message.clone().requires_grad_()), labels)
                loss.backward()
                dist.send(received.grad, 0)
                losses.append(loss.item())
            optimizer.step()
    return losses, local(model.parameters())


def with_mpi_store(record):
    """PyTorch's wheels have no MPI. So the group is given the name and the store that MPI's has."""
    world, group = dist.distributed_c10d._world, dist.group.WORLD

    def record_under_mpi(*arguments):
        real, world.pg_map[group] = world.pg_map[group], ("mpi", dist.PrefixStore("default_pg/", dist.Store()))
        try:
            return record(*arguments)
        finally:
            world.pg_map[group] = real

    return ddp(record_under_mpi, seed=0)


case = functools.partial
BFLOAT16, SMALL_PIECES = {"bf16": {"enabled": True}}, {"sub_group_size": 300, "stage3_param_persistence_threshold": 20}
OFFLOADED = {"round_robin_gradients": True, "offload_optimizer": {"device": "cpu", "pin_memory": False}}
FLOAT16 = {"fp16": {"enabled": True, "initial_scale_power": 18, "hysteresis": 1}}
CASES = {
    "ddp": ddp,
    "ddp-crushed": case(ddp, clip=1e-9),
    "fsdp1": fsdp1,
    "fsdp1-no-sync": case(fsdp1, no_sync=True),
    "fsdp1-orig-grad-op": case(fsdp1, strategy="SHARD_GRAD_OP", orig=True, no_sync=True),
    "fsdp1-hybrid": case(fsdp1, strategy="HYBRID_SHARD"),
    "fsdp1-no-shard": case(fsdp1, strategy="NO_SHARD", orig=True),
    "fsdp1-half": case(fsdp1, orig=True, dtype=torch.float16, scale=1024.0),
    "fsdp1-stale": case(fsdp1, orig=True, clears=False, clip=None),
    "fsdp1-same-data": case(fsdp1, seed=0),
    "fsdp1-crushed": case(fsdp1, clip=1e-9),
    "zero0": case(zero, stage=0),
    "zero1": case(zero, stage=1, halves=True),
    "zero2": case(zero, stage=2, settings=OFFLOADED),
    "zero2-direct": case(zero, stage=2, halves=True, is_direct=True),
    "zero3": case(zero, stage=3, settings=SMALL_PIECES, halves=True),
    "zero0-half": case(zero, stage=0, config=BFLOAT16),
    "zero1-half": case(zero, stage=1, config=BFLOAT16 | {"data_types": {"grad_accum_dtype": "fp32"}}),
    "zero2-scaled": case(zero, stage=2, config=FLOAT16),
    "zero2-crushed": case(zero, stage=2, config={"gradient_clipping": 1e-9}),
    "zero2-unknown": case(zero, stage=2, is_known=False),
    "zero-pipeline": deepspeed_pipeline,
    "alone": alone,
    "tensor-loss": tensor_parallel,
    "context": context_parallel,
    "pipeline-1f1b": case(pipeline, schedule="Schedule1F1B"),
    "pipeline-zero-bubble": case(pipeline, schedule="ScheduleInterleavedZeroBubble", stages_per_rank=2),
    "pipeline-by-hand": pipeline_by_hand,
    "mpi": with_mpi_store,
}


def run(name, record):
    torch.manual_seed(0)
    collectives = count_collectives()
    losses, weights = CASES[name](record)
    return {"losses": losses, "weights": digest(weights), "collectives": count_collectives() - collectives}


def count_collectives():
    return sum(group._get_sequence_number_for_group() for group in dist.distributed_c10d._world.pg_map)


def unrecorded(*_):
    return contextlib.nullcontext()


def recording(name):
    import traintape

    os.makedirs(name, exist_ok=True)
    return lambda model, optimizer=None: traintape.record(
        model, optimizer, f"{name}/trace.parquet", strict=True, probe=True
    )


if __name__ == "__main__":
    dist.init_process_group("gloo")
    mode, *names = sys.argv[1:]
    results = {
        name: [run(name, unrecorded), *([run(name, recording(name))] if mode == "compared" else [])] for name in names
    }
    with open(f"{mode}.rank{dist.get_rank()}.json", "w") as file:
        json.dump(results, file)
    dist.destroy_process_group()
    # A gloo thread that still frees a collective's tensors while Python finalizes aborts the process.
    time.sleep(0.5)
