"""Training steps to time, and the ways to watch them. As a program, it trains when it is told to."""

import contextlib
import functools
import gc
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

import traintape

Workload = tuple[nn.Module, Callable[[], tuple[Tensor, Tensor]]]


class LanguageModel(nn.Module):
    def __init__(self, vocabulary: int, context: int, width: int, depth: int) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocabulary, width), nn.Parameter(torch.zeros(context, width))
        options = {"dropout": 0.0, "activation": "gelu", "batch_first": True, "norm_first": True}
        self.blocks = nn.Sequential(
            *(nn.TransformerEncoderLayer(width, width // 64, 4 * width, **options) for _ in range(depth))
        )
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, vocabulary)

    def forward(self, ids: Tensor) -> Tensor:
        return self.head(self.norm(self.blocks(self.tokens(ids) + self.positions))).flatten(0, 1)


def _cycling(inputs: Callable[[], Tensor], classes: int, targets: int) -> Callable[[], tuple[Tensor, Tensor]]:
    """Made beforehand, so that no step is padded with the time of drawing its batch."""
    batches = [(inputs(), torch.randint(classes, (targets,))) for _ in range(32)]
    return lambda: batches.append(batches.pop(0)) or batches[0]


def mlp() -> Workload:
    model = nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10))
    return model, _cycling(lambda: torch.randn(128, 784), 10, 128)


def resnet(depth: int = 18, batch: int = 32, side: int = 64) -> Workload:
    import torchvision

    model = torchvision.models.get_model(f"resnet{depth}")
    return model, _cycling(lambda: torch.randn(batch, 3, side, side), 1000, batch)


def transformer(
    vocabulary: int = 1000, context: int = 128, width: int = 384, depth: int = 6, batch: int = 16
) -> Workload:
    model = LanguageModel(vocabulary, context, width, depth)
    return model, _cycling(lambda: torch.randint(vocabulary, (batch, context)), vocabulary, batch * context)


class _Logits(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: Tensor) -> Tensor:
        return self.model(input_ids=ids).logits.flatten(0, 1)


def llama(vocabulary: int = 1000, batch: int = 2, context: int = 16) -> Workload:
    """Deep and thin, so that Python takes nearly all its time, as it does on the host of a GPU."""
    import peft
    import transformers

    sizes = {"hidden_size": 64, "intermediate_size": 172, "num_hidden_layers": 32, "num_attention_heads": 4}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=vocabulary, use_cache=False, **sizes))
    model = _Logits(peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear")))
    return model, _cycling(lambda: torch.randint(vocabulary, (batch, context)), vocabulary, batch * context)


WORKLOADS = {"mlp": mlp, "resnet": resnet, "transformer": transformer, "llama": llama}


@contextlib.contextmanager
def by_hand(model: nn.Module, optimizer: torch.optim.Optimizer, _: Path) -> Iterator[None]:
    """The same statistics of outputs, gradients, weights and updates, in torch ops. It writes no file."""

    def measure(tensor: Tensor) -> None:
        x = tensor.detach().float()
        torch.stack(
            [x.norm(), *torch.std_mean(x), *x.aminmax(), x.isnan().sum(), x.isinf().sum(), (x == 0).sum()]
        ).tolist()

    def after_call(_: nn.Module, __: object, output: object) -> None:
        if isinstance(output, Tensor):
            measure(output)
            if output.requires_grad:
                output.register_hook(measure)

    def after_step(*_: object) -> None:
        for parameter, snapshot in zip(trained, snapshots, strict=True):
            for tensor in (parameter.grad, parameter, parameter.detach() - snapshot):
                measure(tensor)
            snapshot.copy_(parameter.detach())

    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    snapshots = [parameter.detach().clone() for parameter in trained]
    for module in model.modules():
        module.register_forward_hook(after_call)
    optimizer.register_step_post_hook(after_step)
    yield


@contextlib.contextmanager
def with_wandb(model: nn.Module, optimizer: torch.optim.Optimizer, path: Path) -> Iterator[None]:
    os.environ.update(WANDB_SILENT="true", WANDB_ERROR_REPORTING="false")
    import wandb

    with wandb.init(mode="offline", dir=path.parent) as run:
        run.watch(model, log="all", log_freq=1)
        optimizer.register_step_post_hook(lambda *_: run.log({}))
        yield


@contextlib.contextmanager
def idle_hooks(*_: object) -> Iterator[None]:
    """What PyTorch itself charges for the hooks that the recorder needs. They do nothing."""

    def nothing(*_: object) -> None:
        pass

    def after_call(module: nn.Module, _: object, __: object, output: object) -> None:
        if isinstance(output, Tensor) and output.grad_fn is not None and not module._modules:
            output.grad_fn.register_prehook(nothing)

    nn.modules.module.register_module_forward_pre_hook(nothing)
    nn.modules.module.register_module_forward_hook(after_call, with_kwargs=True, always_call=True)
    register_optimizer_step_pre_hook(nothing)
    register_optimizer_step_post_hook(nothing)
    yield


WATCHERS = {
    "bare": lambda *_: contextlib.nullcontext(),
    "traintape": traintape.record,
    "skipped": functools.partial(traintape.record, every=10**9),
    "idle hooks": idle_hooks,
    "by hand": by_hand,
    "wandb": with_wandb,
}


def serve(workload: str, watcher: str, path: str) -> None:
    """For each number that it reads, it takes that many steps and prints the seconds."""
    torch.manual_seed(0)
    model, next_batch = WORKLOADS[workload]()
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=1e-4)
    with WATCHERS[watcher](model, optimizer, Path(path)):
        # The imports leave one full collection due. It takes several steps' time, and could fall into any turn.
        gc.collect()
        for line in sys.stdin:
            began = time.perf_counter()
            for _ in range(int(line)):
                inputs, targets = next_batch()
                optimizer.zero_grad()
                F.cross_entropy(model(inputs), targets).backward()
                optimizer.step()
            print(time.perf_counter() - began, flush=True)


if __name__ == "__main__":
    serve(*sys.argv[1:])
