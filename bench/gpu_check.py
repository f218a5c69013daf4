"""Checks the CUDA path on a real GPU. It needs only PyTorch and the traintape wheel.

It checks the numbers, that training ends on the same bits, and that nothing synchronises. Then it
prints the overhead and the extra memory. Without a GPU, it runs small models on the CPU.
"""

import contextlib
import math
import os
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import traintape
from traintape._measure.meter import Meter

HAS_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if HAS_GPU else "cpu")


class Bottleneck(nn.Module):
    def __init__(self, given: int, inner: int, stride: int) -> None:
        super().__init__()
        first, second = self.normed(given, inner, 1), self.normed(inner, inner, 3, stride)
        self.branch = nn.Sequential(*first, nn.ReLU(True), *second, nn.ReLU(True), *self.normed(inner, 4 * inner, 1))
        self.skip = nn.Sequential(*self.normed(given, 4 * inner, 1, stride)) if given != 4 * inner else nn.Identity()

    @staticmethod
    def normed(given: int, made: int, size: int, stride: int = 1) -> list[nn.Module]:
        return [nn.Conv2d(given, made, size, stride, size // 2, bias=False), nn.BatchNorm2d(made)]

    def forward(self, x: Tensor) -> Tensor:
        return (self.branch(x) + self.skip(x)).relu_()


class ResNet50(nn.Sequential):
    def __init__(self) -> None:
        layers, given = [*Bottleneck.normed(3, 64, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)], 64
        for inner, depth in ((64, 3), (128, 4), (256, 6), (512, 3)):
            for at in range(depth):
                layers.append(Bottleneck(given, inner, 2 if at == 0 and inner > 64 else 1))
                given = 4 * inner
        super().__init__(*layers)
        self.head = nn.Linear(given, 1000)

    def forward(self, x: Tensor) -> Tensor:
        *body, head = self
        for layer in body:
            x = layer(x)
        return head(x.mean((2, 3)))


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv, self.merge = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width)), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.qkv(x).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        x = x + self.merge(F.scaled_dot_product_attention(query, key, value, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


def resnet() -> tuple[nn.Module, Tensor, Tensor]:
    batch, side = (128, 224) if HAS_GPU else (2, 32)
    images = torch.randn(batch, 3, side, side).contiguous(memory_format=torch.channels_last)
    return ResNet50().to(memory_format=torch.channels_last), images, torch.randint(1000, (batch,))


def gpt() -> tuple[nn.Module, Tensor, Tensor]:
    words, width, depth, shape = (50304, 768, 12, (8, 1024)) if HAS_GPU else (500, 128, 2, (2, 32))
    blocks = [Block(width) for _ in range(depth)]
    model = nn.Sequential(
        nn.Embedding(words, width), *blocks, nn.LayerNorm(width), nn.Linear(width, words, False), nn.Flatten(0, 1)
    )
    model[-2].weight = model[0].weight
    nn.init.normal_(model[0].weight, std=0.02)
    return model, torch.randint(words, shape), torch.randint(words, (math.prod(shape),))


class Run:
    def __init__(self, make: Callable[[], tuple[nn.Module, Tensor, Tensor]]) -> None:
        torch.manual_seed(0)
        self.model, self.inputs, self.targets = (part.to(DEVICE) for part in make())
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-4, fused=True)

    @contextlib.contextmanager
    def recorded(self) -> Iterator[None]:
        with (
            tempfile.TemporaryDirectory() as folder,
            contextlib.redirect_stderr(None),
            traintape.record(self.model, self.optimizer, Path(folder, "trace.parquet"), strict=True),
        ):
            yield

    def train(self, steps: int) -> None:
        for _ in range(steps):
            self.optimizer.zero_grad()
            with torch.autocast(DEVICE.type, torch.bfloat16, enabled=HAS_GPU):
                loss = F.cross_entropy(self.model(self.inputs), self.targets)
            loss.backward()
            self.optimizer.step()

    def measure(self, steps: int) -> tuple[float, int]:
        """The seconds of a step, and the peak of memory on the GPU."""
        self.train(3)
        if HAS_GPU:
            torch.cuda.synchronize()
            torch.cuda.reset_peak_memory_stats()
        began = time.perf_counter()
        self.train(steps)
        if HAS_GPU:
            torch.cuda.synchronize()
        return (time.perf_counter() - began) / steps, torch.cuda.max_memory_allocated() if HAS_GPU else 0


def numbers_are_right() -> bool:
    noise, meter = torch.randn(2**24 + 12_345), Meter()
    tensors = [noise + 100, noise * 1e30, noise * 1e-30, noise.relu().bfloat16(), noise.half()[:7], (noise * 9).long()]
    tensors += [noise.masked_fill(noise > 3, math.nan), noise[:6000].view(20, 300)[:, ::2]]
    on_device = [tensor.to(DEVICE) for tensor in tensors]
    readings = [*map(meter.tensor, on_device), *meter.tensors(on_device)]
    samples = [meter.samples(tensor[:6].reshape(2, -1)) for tensor in (*on_device, *tensors)]
    meter.drain()
    for reading, tensor in zip(readings, tensors * 2, strict=True):
        x, found = tensor[tensor.isfinite()].double(), dict(reading.statistics())
        expected = {"l2": x.norm(), "std": x.std(correction=0), "min": x.min(), "max": x.max()}
        are_close = all(math.isclose(found[name], value, rel_tol=1e-5) for name, value in expected.items())
        if not are_close or (found["nan_count"], found["zero_count"]) != (tensor.isnan().sum(), (x == 0).sum()):
            return False
    fingerprints = [own.fingerprints() for own in samples]
    return fingerprints[: len(tensors)] == fingerprints[len(tensors) :]


def bits_are_the_same(make: Callable[[], tuple[nn.Module, Tensor, Tensor]]) -> bool:
    torch.use_deterministic_algorithms(True)
    bare, recorded = Run(make), Run(make)
    bare.train(3)
    with recorded.recorded():
        recorded.train(3)
    torch.use_deterministic_algorithms(False)
    return all(map(torch.equal, bare.model.state_dict().values(), recorded.model.state_dict().values()))


def nothing_synchronises(run: Run) -> bool:
    with run.recorded():
        torch.cuda.set_sync_debug_mode("error")
        try:
            run.train(5)
        except RuntimeError as error:
            print(error)
            return False
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return True


def overhead(run: Run) -> str:
    ratios, steps = [], 20 if HAS_GPU else 3
    for _ in range(3):
        before, memory = run.measure(steps)
        with run.recorded():
            recorded, recorded_memory = run.measure(2 * steps)
        ratios.append(2 * recorded / (before + run.measure(steps)[0]))
    extra = f", {(recorded_memory - memory) / 1e6:.0f} MB more" if HAS_GPU else ""
    return f"{statistics.median(ratios):.3f} times a bare step of {1000 * before:.0f} ms{extra}"


def main() -> int:
    print(
        f"PyTorch {torch.__version__} on",
        torch.cuda.get_device_name() if HAS_GPU else "the CPU, with small inputs: there is no GPU",
    )
    results = []

    def check(what: str, passes: bool) -> None:
        results.append(passes)
        print(f"{what}: {'ok' if passes else 'FAILED'}")

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        check("statistics and fingerprints", numbers_are_right())
        for name, make in (("ResNet-50", resnet), ("GPT-2", gpt)):
            check(f"{name}, same bits", bits_are_the_same(make))
            if HAS_GPU:
                check(f"{name}, no synchronisation", nothing_synchronises(Run(make)))
            print(f"{name}, overhead: {overhead(Run(make))}")
    own = {str(warning.message) for warning in caught if str(warning.message).startswith("traintape")}
    check(" ".join(["no warning from the recorder", *own]), not own)
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
