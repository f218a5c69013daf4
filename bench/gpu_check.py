"""Checks the CUDA path on a real GPU. It needs only PyTorch and the traintape wheel.

It checks the kernel's numbers, also under compute-sanitizer where that is installed; that training ends on the same
bits; that nothing synchronises; and that graphs can be captured. Then it prints the overhead and its targets, which
must be met on an H100. Without a GPU, it runs small models on the CPU, and only in eager mode.
"""

import argparse
import contextlib
import itertools
import math
import os
import shutil
import statistics
import subprocess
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
from torch.utils.data import DataLoader, TensorDataset

import traintape
from traintape import _native
from traintape._measure.meter import Meter

HAS_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if HAS_GPU else "cpu")
#: The time that recording everything adds, over that of reading those bytes once; and the cost of every="auto".
MOST_READS, MOST_AUTO = 1.5, 1.02

#: A model, its data and the batch size.
Workload = tuple[nn.Module, TensorDataset, int]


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


def resnet() -> Workload:
    batch, side = (128, 224) if HAS_GPU else (2, 32)
    images = torch.randint(256, (8 * batch, side, side, 3), dtype=torch.uint8)
    return (
        ResNet50().to(memory_format=torch.channels_last),
        TensorDataset(images, torch.randint(1000, (8 * batch,))),
        batch,
    )


def gpt() -> Workload:
    words, width, depth, batch, length = (50304, 768, 12, 8, 1024) if HAS_GPU else (500, 128, 2, 2, 32)
    blocks = [Block(width) for _ in range(depth)]
    model = nn.Sequential(
        nn.Embedding(words, width), *blocks, nn.LayerNorm(width), nn.Linear(width, words, False), nn.Flatten(0, 1)
    )
    model[-2].weight = model[0].weight
    nn.init.normal_(model[0].weight, std=0.02)
    return model, TensorDataset(*torch.randint(words, (2, 64 * batch, length))), batch


def wait() -> None:
    if HAS_GPU:
        torch.cuda.synchronize()


@contextlib.contextmanager
def recording(model: nn.Module, optimizer: torch.optim.Optimizer | None, **options: object) -> Iterator[None]:
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.redirect_stderr(None),
        traintape.record(model, optimizer, Path(folder, "trace.parquet"), strict=True, **options),
    ):
        yield


class Run:
    def __init__(self, make: Callable[[], Workload], is_compiled: bool = False) -> None:
        torch.manual_seed(0)
        torch.compiler.reset()
        model, data, batch = make()
        self.model, self.is_compiled = model.to(DEVICE), is_compiled
        self.called = torch.compile(self.model) if is_compiled else self.model
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-4, fused=True)
        options = {"num_workers": 4, "persistent_workers": True, "pin_memory": True} if HAS_GPU else {}
        # Many epochs in one, so that the workers never pause.
        self.loader = DataLoader(data, batch, sampler=list(range(len(data))) * 200, **options)

    def recorded(self, **options: object) -> contextlib.AbstractContextManager[None]:
        return recording(self.called, self.optimizer, **options)

    def steps(self) -> Iterator[None]:
        for inputs, targets in self.loader:
            inputs, targets = inputs.to(DEVICE, non_blocking=True), targets.to(DEVICE, non_blocking=True)
            inputs = inputs.permute(0, 3, 1, 2) / 255 if inputs.dtype == torch.uint8 else inputs
            self.optimizer.zero_grad()
            with torch.autocast(DEVICE.type, torch.bfloat16, enabled=HAS_GPU):
                loss = F.cross_entropy(self.called(inputs), targets.flatten())
            loss.backward()
            yield self.optimizer.step()

    def train(self, count: int) -> None:
        list(itertools.islice(self.steps(), count))

    def measure(self, warm_up: int, count: int) -> tuple[float, int]:
        """The mean seconds of a step, and the peak of memory on the GPU."""
        steps = self.steps()
        list(itertools.islice(steps, warm_up if HAS_GPU else 1))
        wait()
        if HAS_GPU:
            torch.cuda.reset_peak_memory_stats()
        began = time.perf_counter()
        count = len(list(itertools.islice(steps, count if HAS_GPU else 2)))
        wait()
        return (time.perf_counter() - began) / count, torch.cuda.max_memory_allocated() if HAS_GPU else 0

    def recorded_bytes(self) -> int:
        """Of a step: each activation and its gradient, and each parameter's gradient, weight and earlier weight."""
        activations: dict[tuple[int, int], Tensor] = {}

        def note(*tensors: Tensor) -> None:
            activations.update({(id(tensor), tensor._version): tensor for tensor in tensors})

        def is_recorded(module: nn.Module) -> bool:
            return not self.is_compiled or isinstance(module, nn.Linear | nn.Conv2d)

        with contextlib.ExitStack() as hooks:
            for module in filter(is_recorded, self.model.modules()):
                hooks.enter_context(module.register_forward_hook(lambda _, __, output: note(output)))
                if not self.is_compiled:
                    hooks.enter_context(module.register_forward_pre_hook(lambda _, inputs: note(*inputs)))
            called, self.called = self.called, self.model
            self.train(1)
            self.called = called
        of_activations = sum(tensor.nbytes * (1 + tensor.requires_grad) for tensor in activations.values())
        return of_activations + 3 * sum(parameter.nbytes for parameter in self.model.parameters())


def bytes_per_second() -> float:
    """Of torch.sum, on a tensor that no cache holds."""
    tensor, seconds = torch.ones(2**29 if HAS_GPU else 2**25, device=DEVICE), []
    for _ in range(10):
        wait()
        began = time.perf_counter()
        tensor.sum()
        wait()
        seconds.append(time.perf_counter() - began)
    return tensor.nbytes / statistics.median(seconds)


def agree(found: _native.Reading | None, tensor: Tensor) -> bool:
    x, own = tensor.double(), dict((found and found.statistics()) or ())
    finite = x[x.isfinite()]
    expected = {"l2": finite.norm(), "std": finite.std(correction=0), "min": finite.min(), "max": finite.max()}
    expected |= {"nan_count": x.isnan().sum(), "zero_count": (x == 0).sum()}
    return bool(own) and all(math.isclose(own[name], value, rel_tol=1e-5) for name, value in expected.items())


def numbers_are_right(device: torch.device, size: int) -> bool:
    """It calls the native functions, which return None unless the kernel takes the tensor."""
    noise, meter = torch.randn(size + 12_345), Meter()
    tensors = [noise + 100, noise * 1e30, noise * 1e-30, noise.relu().bfloat16(), noise.half()[:7], (noise * 9).long()]
    tensors += [noise.masked_fill(noise > 3, math.nan), noise.double(), noise.abs().byte(), noise > 0]
    tensors += [noise.to(torch.float8_e4m3fn), noise.to(torch.float8_e5m2)] if HAS_GPU else []
    on_device = [tensor.to(device) for tensor in tensors]
    for own in (tensors, on_device):
        own += [own[0][:6000].view(20, 300)[:, ::2], own[3][1:], own[3][:12_288].view(24, 512)[:, 128:256]]
    meter.tensors(on_device)
    readings = list(zip([*map(_native.read, on_device), *_native.read_all(on_device)], tensors * 2, strict=True))
    weights, earlier = [tensors[0], tensors[3]], [noise.clone(), noise.bfloat16()]
    snapshots = [tensor.to(device, copy=True) for tensor in earlier]
    for both, now, before in zip(
        _native.read_updates([on_device[0], on_device[3]], snapshots), weights, earlier, strict=True
    ):
        readings += zip(both or (None, None), (now, now.float() - before.float()), strict=True)
    ids, maps = tensors[5][:12_000].view(4, -1).relu(), noise[:12_000].view(2, 1500, 4).sub(1).relu()
    words = [[_native.read_samples(ids.to(own)), _native.read_samples(maps.to(own))] for own in (device, "cpu")]
    words = [[*found, _native.read_units(maps.to(own), 1)] for found, own in zip(words, (device, "cpu"), strict=True)]
    tallies = [_native.read_classes(ids.to(own), 100, 0) or [None] * 3 for own in (device, "cpu")]
    meter.drain()
    readings += [(own, torch.tensor(dict(other.statistics())["mean"])) for own, other in zip(*tallies, strict=True)]
    return (
        all(itertools.starmap(agree, readings))
        and all(own and own.fingerprints() == other.fingerprints() for own, other in zip(*words, strict=True))
        and all(torch.equal(snapshot.cpu(), weight) for snapshot, weight in zip(snapshots, weights, strict=True))
    )


def numbers_are_right_on_a_side_stream() -> bool:
    with torch.cuda.stream(torch.cuda.Stream()):
        return numbers_are_right(DEVICE, 2**20)


def sanitizer_is_content(sanitizer: str, tool: str) -> bool:
    """Without PyTorch's cache, each tensor has bounds of its own."""
    command = [sanitizer, "--tool", tool, "--error-exitcode", "1", sys.executable, __file__, "--numbers-only"]
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        print(done.stdout, done.stderr)
    return done.returncode == 0


def bits_are_the_same(make: Callable[[], Workload]) -> bool:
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


def graphed_training(is_recorded: bool) -> Tensor:
    """The weight after some eager steps, the capture of a whole step, and some replays."""
    torch.manual_seed(0)
    model, inputs = nn.Linear(256, 256, device=DEVICE), torch.randn(64, 256, device=DEVICE)
    optimizer, graph, side = torch.optim.SGD(model.parameters(), lr=0.1), torch.cuda.CUDAGraph(), torch.cuda.Stream()

    def step() -> None:
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        optimizer.step()

    with recording(model, optimizer) if is_recorded else contextlib.nullcontext():
        wait()
        with torch.cuda.stream(side):
            for _ in range(3):
                step()
        with torch.cuda.graph(graph, stream=side):
            step()
        for _ in range(3):
            graph.replay()
    return model.weight


def overhead(run: Run, rate: float) -> tuple[str, bool]:
    """And whether it meets both targets."""
    reading_time, (before, memory) = run.recorded_bytes() / rate, run.measure(10, 100)
    with run.recorded():
        in_full, recorded_memory = run.measure(10, 100)
    with run.recorded(every="auto"):
        sampled = run.measure(300, 512)[0]
    bare = (before + run.measure(10, 100)[0]) / 2
    reads, extra = (in_full - bare) / reading_time, (recorded_memory - memory) / 1e6
    lines = [
        f"a bare step takes {1000 * bare:.1f} ms, and reading the recorded bytes once {1000 * reading_time:.1f} ms",
        f"everything: {in_full / bare:.3f} times the bare step, and {extra:.0f} MB more memory",
        f"that adds {reads:.2f} times the time to read the bytes (target {MOST_READS})",
        f'every="auto": {sampled / bare:.3f} times the bare step (target {MOST_AUTO})',
    ]
    return "\n  ".join(lines), reads <= MOST_READS and sampled / bare <= MOST_AUTO


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--numbers-only", action="store_true", help="check only the kernel, on small tensors")
    if parser.parse_args().numbers_only:
        return 0 if numbers_are_right(DEVICE, 2**16) else 1
    hardware = torch.cuda.get_device_name() if HAS_GPU else "the CPU, with small inputs: there is no GPU"
    print(f"PyTorch {torch.__version__} on {hardware}")
    results = []

    def check(what: str, passes: bool) -> None:
        results.append(passes)
        print(f"{what}: {'ok' if passes else 'FAILED'}", flush=True)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for device in [torch.device("cuda", index) for index in range(torch.cuda.device_count())][:2] or [DEVICE]:
            check(f"the kernel's numbers on {device}", numbers_are_right(device, 2**24))
        if HAS_GPU:
            check("the kernel's numbers on a side stream", numbers_are_right_on_a_side_stream())
            check("a captured step, same bits", torch.equal(graphed_training(False), graphed_training(True)))
            if sanitizer := shutil.which("compute-sanitizer") or shutil.which("/usr/local/cuda/bin/compute-sanitizer"):
                for tool in ("memcheck", "racecheck", "synccheck"):
                    check(f"compute-sanitizer, {tool}", sanitizer_is_content(sanitizer, tool))
            else:
                print("compute-sanitizer is not installed, and was not run")
        rate = bytes_per_second()
        print(f"torch.sum reads {rate / 1e9:.0f} GB/s")
        for name, make in (("ResNet-50", resnet), ("GPT-2", gpt)):
            check(f"{name}, same bits", bits_are_the_same(make))
            if HAS_GPU:
                check(f"{name}, no synchronisation", nothing_synchronises(Run(make)))
            for mode in ("eager", "compiled") if HAS_GPU else ("eager",):
                figures, meets_targets = overhead(Run(make, is_compiled=mode == "compiled"), rate)
                print(f"{name}, {mode}: {figures}")
                if "H100" in hardware:
                    check(f"{name}, {mode}, targets", meets_targets)
    own = {str(warning.message) for warning in caught if str(warning.message).startswith("traintape")}
    check(" ".join(["no warning from the recorder", *own]), not own)
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
