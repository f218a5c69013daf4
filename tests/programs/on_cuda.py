"""Runs the CUDA path against the stand-in for the driver, whose library is the first argument.

The kernel's state belongs to the process, so each case runs in a fork of its own. Further arguments name cases.
"""

import math
import os
import signal
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path

import pytest
import torch
import torch._dynamo  # Each fork's first optimizer would import it.
from test_device import assert_same_numbers
from test_statistics import TENSORS, assert_right, noise
from torch import nn

import traintape
from cuda_stand_in import Driver
from harness import Trace, batches, bits, fit, mlp
from traintape import _native
from traintape._measure import snapshots
from traintape._measure.meter import Meter

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
ENTRIES = ("read_tensors", "read_updates", "read_samples", "read_units", "read_classes", "gather")
CASES = {}


def case(function):
    CASES[function.__name__] = function


def introduce(driver, *dtypes, device=0):
    meter = Meter()
    for dtype in dtypes or [torch.float32]:
        meter.tensor(driver.on_device(torch.ones(3, dtype=dtype), device))
    meter.drain()
    return meter


def statistics(reading):
    return dict(reading.statistics())


def launches(driver):
    return {entry: driver.count(entry) for entry in ENTRIES}


def launches_since(driver, before):
    return {entry: count - before[entry] for entry, count in launches(driver).items() if count > before[entry]}


def awkward_tensors():
    big, first_is_far = noise(70_001), noise(40_000).masked_fill(torch.arange(40_000) == 0, 1e6)
    masked = big.masked_fill(big > 3, math.nan).masked_fill(big < -3, -math.inf).masked_fill(big.abs() < 0.1, 0)
    yield from (tensor for tensor in TENSORS.values() if not tensor.is_neg() and tensor.numel() < 100_000)
    yield from (
        big + 100,
        big * 1e-3 + 100,
        first_is_far,
        big.clamp(-3, 3) * 1e38,
        big * 1e-42,
        torch.full((999,), 0.1),
    )
    yield (big[:9000] * 1e3).long() + 2**45
    yield -(big[:9000] * 30).to(torch.int8)
    for dtype in FLOATS:
        own = masked.to(dtype)
        yield from (own, own[1:], own[5:300], own[:7], own[:64_000].view(10, 25, 256)[:, 1:, 64:192])
        yield from (own[:9000].view(90, 100)[:, 3:50], own[::3], own[:4096].expand(3, -1), own[:600].unfold(0, 64, 8))
    for dtype in (torch.float8_e4m3fn, torch.float8_e5m2):
        yield torch.arange(256, dtype=torch.uint8).view(dtype)


@case
def statistics_are_right_for_every_dtype_magnitude_and_layout(driver):
    tensors = list(awkward_tensors())
    meter, on_device = introduce(driver, *{tensor.dtype for tensor in tensors}), list(map(driver.on_device, tensors))
    before = launches(driver)
    readings = [*map(_native.read, on_device), *_native.read_all(on_device)]
    meter.send()
    assert not any(reading.statistics() for reading in readings), "the device has done nothing yet"
    assert launches_since(driver, before) == {"read_tensors": len(tensors) + 1, "gather": 1}
    meter.drain()
    for reading, tensor in zip(readings, tensors * 2, strict=True):
        assert_right(statistics(reading), tensor)
        finite = tensor.double()[tensor.double().isfinite()]
        assert statistics(reading)["mean_abs"] == pytest.approx(finite.abs().mean().item(), rel=1e-5, abs=0)


@case
def float64_keeps_its_whole_range(driver):
    meter, ordinary = introduce(driver, torch.float64), noise(9000).double().relu()
    for factor in (1e300, 1e-300):
        reading = _native.read(driver.on_device(ordinary * factor))
        meter.drain()
        assert statistics(reading)["std"] == pytest.approx(ordinary.std(correction=0).item() * factor, rel=1e-9, abs=0)
        assert statistics(reading)["mean"] == pytest.approx(ordinary.mean().item() * factor, rel=1e-9, abs=0)


@case
def one_launch_takes_all_updates_and_refreshes_their_snapshots(driver):
    meter, weights, earlier = introduce(driver, *FLOATS, torch.float64), [], []
    for dtype in (*FLOATS, torch.float64):
        own, old = noise(30_000).to(dtype), (noise(30_000) * 0.75).to(dtype)
        own[17_000], old[40] = math.nan, math.inf
        weights += [own, own[:1], own[1:], own[3:], own.view(10, 30, 10, 10).permute(0, 3, 1, 2)]
        earlier += [old, old[:1], old[1:], old[3:].clone(), old.view(10, 30, 10, 10).permute(0, 3, 1, 2)]
    copies, before = list(map(driver.on_device, earlier)), launches(driver)
    found = meter.updates(list(map(driver.on_device, weights)), copies)
    meter.drain()
    assert launches_since(driver, before) == {"read_updates": 1, "gather": 1}
    for (now, update), weight, old in zip(found, weights, earlier, strict=True):
        assert_right(statistics(now), weight)
        assert_right(
            statistics(update), weight - old if weight.dtype == torch.float64 else weight.float() - old.float()
        )
    assert bits(copies) == bits(weights)
    weight = driver.on_device(noise(8, 8))
    for other in (weight, driver.on_device(noise(8, 8).T), driver.on_device(noise(8, 8).half())):
        assert _native.read_updates([weight], [other]) == [None], "only a separate copy with its layout is written to"


@case
def fingerprints_units_and_classes_are_the_cpus(driver):
    ids = (noise(5, 700).abs() * 50).long() * (torch.arange(700) < torch.tensor([0, 1, 255, 257, 700])[:, None])
    tensors = [own for own in TENSORS.values() if not own.is_neg() and "float8" not in str(own.dtype)]
    tensors = [own[:60] if own.dim() else own for own in tensors] + [ids, ids.int()[:, :9], ids[0], noise(2, 3, 5000)]
    meter = introduce(driver, *{tensor.dtype for tensor in tensors})
    pairs = [(_native.read_samples(driver.on_device(tensor)), _native.read_samples(tensor)) for tensor in tensors]
    maps = noise(6, 21, 9, 9).relu() * (torch.arange(21) % 4 > 0)[:, None, None] * -1
    maps[5, 4, 8, 8] = 1
    for tensor in (
        maps,
        maps.bfloat16().contiguous(memory_format=torch.channels_last),
        maps[:, :, ::2],
        maps[:, :, 0, 0],
    ):
        for axis in (1, tensor.dim() - 1):
            on_host = _native.read_units(tensor.contiguous(), axis)
            pairs.append((_native.read_units(driver.on_device(tensor), axis), on_host))
    tallies = []
    for targets, ignored in ((ids, 0), (ids.T, None), (ids[1:2] * 0 + 7, -100), (ids[0], 0)):
        found = _native.read_classes(driver.on_device(targets), 1001, ignored)
        tallies += zip(found, _native.read_classes(targets, 1001, ignored), strict=True)
    beyond = _native.read_classes(driver.on_device(torch.tensor([-5, 0, 2, 10**12])), 3, None)
    meter.drain()
    assert all(found.fingerprints() == expected.fingerprints() for found, expected in pairs)
    assert all(statistics(own)["mean"] == pytest.approx(statistics(other)["mean"], abs=1e-12) for own, other in tallies)
    assert [statistics(own)["mean"] for own in beyond] == pytest.approx([4, 2, math.log(2)])


@case
def memory_is_used_again_however_far_the_device_lags(driver):
    meter, rows = introduce(driver), driver.on_device(noise(70_000, 1))
    small = [driver.on_device(torch.full((2,), float(at))) for at in range(50)]
    expected = _native.read_samples(noise(70_000, 1)).fingerprints()
    allocated = []
    for _ in range(3):
        # Together they overflow the device's memory for results, and the most tensors that a launch takes.
        samples, readings = [_native.read_samples(rows) for _ in range(9)], _native.read_all(small * 90)
        meter.drain()
        assert all(own.fingerprints() == expected for own in samples)
        assert [statistics(reading)["mean"] for reading in readings] == list(range(50)) * 90
        allocated.append((driver.count("cuMemAlloc_v2"), driver.count("cuMemHostAlloc")))
    assert allocated[1] == allocated[2] and allocated[2][0] == 1, allocated
    assert _native.read_samples(driver.on_device(noise(600_000))) is None, "torch ops take what can never fit"
    assert statistics(_native.read(driver.on_device(torch.empty(0, 3))))["numel"] == 0


@case
def work_goes_to_the_tensors_own_device_and_stream(driver):
    driver.set_context(0, True)
    introduce(driver, device=0)
    meter, values = introduce(driver, device=1), noise(5000)
    tensors = [driver.on_device(torch.zeros(5000), device) for device in (1, 0, 1)]
    driver.streams[1] = side = driver.stream(1)
    driver.copy(side, tensors[0].data_ptr(), values.data_ptr(), values.nbytes)
    readings = [_native.read(tensors[0]), *_native.read_all(tensors)]
    driver.destroy(side)
    driver.streams[1] = 0
    readings.append(_native.read(tensors[2]))
    meter.send()
    driver.finish()
    meter.drain()
    assert [statistics(reading)["max"] for reading in readings] == [values.max(), values.max(), 0, 0, 0]
    assert driver.context_depth() == 1
    driver.set_context(0, False)
    assert _native.read(tensors[1]) is None, "in a context of the program's own, torch ops keep the order of its work"


@case
def the_stand_in_notices_breaches(driver):
    meter, tensor = introduce(driver), driver.on_device(torch.zeros(64))
    driver.copy(driver.stream(0), tensor.data_ptr(), (ones := torch.ones(64)).data_ptr(), ones.nbytes)
    short, foreign = driver.on_device(torch.zeros(64)), driver.on_device(torch.zeros(64))
    driver.place(short.data_ptr(), short.nbytes - 1, 0)
    driver.place(foreign.data_ptr(), foreign.nbytes, 1)
    _native.read_all([tensor, short, foreign])
    meter.send()
    driver.finish()
    assert driver.breaches().decode().splitlines() == [
        "an access out of bounds",
        "an access to another device's memory",
        "two streams use the same memory in no order",
    ]


@case
def nothing_is_captured_and_no_capture_is_spoilt(driver):
    capturing, tensor = driver.stream(0), driver.on_device(noise(100))
    driver.capture(capturing, True)
    driver.streams[0] = capturing
    _native.introduce_to_cuda(tensor, _native.read(noise(100)))
    assert driver.count("cuModuleLoadData") == 0
    driver.streams[0] = 0  # As another thread's work would go on meanwhile.
    meter = introduce(driver)
    reading = _native.read(tensor)
    driver.streams[0] = capturing
    assert [_native.read(tensor), *_native.read_all([tensor] * 2), _native.read_samples(tensor)] == [None] * 4
    meter.drain()
    assert_right(statistics(reading), noise(100))


@case
def numbers_arrive_without_a_further_step_and_a_device_that_fails_holds_nothing_up(driver):
    meter, tensor = introduce(driver), driver.on_device(noise(100))
    arrives = _native.read(tensor)
    meter.send()
    driver.finish()
    while not arrives.statistics():
        time.sleep(0.01)
    lost = _native.read(tensor)
    meter.send()
    driver.fail("everything")
    meter.drain()
    assert lost.statistics() is None


@case
def a_device_that_hangs_does_not_hold_up_the_end(driver):
    meter, reading = introduce(driver), _native.read(driver.on_device(noise(100)))
    driver.hang()
    meter.drain()
    assert reading.statistics() is None


@case
def a_real_cuda_tensor_is_found_by_its_device_and_address(driver):
    introduce(driver, device=1).drain()
    held = driver.on_device(noise(40, 50), 1)
    storage = torch._C._construct_storage_from_data_pointer(held.data_ptr(), torch.device("cuda:1"), held.nbytes)
    layout = {"dtype": held.dtype, "size": (39, 10), "stride": (50, 2), "storage_offset": 53}
    tensor = torch._C._construct_CUDA_Tensor_From_Storage_And_Metadata(layout, storage)
    del torch.Tensor.get_device, torch.Tensor.is_cuda, torch.Tensor.is_cpu
    reading = _native.read(tensor)
    Meter().drain()
    assert_right(statistics(reading), noise(40, 50)[1:, 3:23:2])


class Shared(nn.Module):
    def __init__(self):
        super().__init__()
        self.parts, self.frozen = nn.ModuleList(nn.Linear(32, 32) for _ in range(3)), nn.Linear(32, 32)
        self.average = nn.Parameter(torch.zeros(4), requires_grad=False)
        self.frozen.requires_grad_(False)

    def forward(self, x):
        self.average.data += 1
        return self.frozen(sum(part(x) for part in self.parts))


def train(folder, name, steps=8, before_step=lambda step: None):
    torch.manual_seed(0)
    model = mlp(nn.BatchNorm1d(32), nn.ReLU(), Shared())
    model[1].bias.data[:8], model[1].bias.data[8:] = -100, 1  # A quarter of the units are off.
    optimizer = torch.optim.SGD([own for own in model.parameters() if own.requires_grad], lr=0.1, momentum=0.9)
    with traintape.record(model, optimizer, folder / name, strict=True):
        for step, batch in enumerate(batches(steps)):
            before_step(step)
            fit(model, optimizer, [batch])
    return bits(model), Trace(folder / name)


def assert_trains_as_on_the_host(driver, before_step=lambda step: None):
    with tempfile.TemporaryDirectory() as folder:
        expected_bits, on_host = train(Path(folder), "host.parquet")
        driver.take_all_tensors()
        found_bits, on_device = train(Path(folder), "device.parquet", before_step=before_step)
        assert found_bits == expected_bits
        assert_same_numbers(on_device, on_host, 1e-5)
        assert on_device.details("run", "end")[0]["dropped_rows"] == 0
        assert on_device.values("3.parts.0", "units")[-1] == on_host.values("3.parts.0", "units")[-1] == 0.25
        return on_device


def count_a_step(driver):
    seen = {}
    assert_trains_as_on_the_host(
        driver, lambda step: seen.update({step: (launches(driver), driver.count("cuStreamQuery"), driver.bytes_read())})
    )
    assert seen[1][1] == seen[7][1], "nothing asks the device after the self-check"
    return {entry: seen[7][0][entry] - seen[6][0][entry] for entry in ENTRIES}


@case
def a_step_reads_each_tensor_once_and_sends_once(driver):
    # Inputs and targets; nine outputs and a sum, and their gradients; the loss's prediction, target and value;
    # the root of the backward pass; all gradients after that pass and at the step; the moving weight; the buffers.
    tensors = 2 + 9 + 9 + 3 + 1 + 2 + 1 + 1
    assert count_a_step(driver) == dict(zip(ENTRIES, (tensors, 1, 2, 3, 1, 1), strict=True))


@case
def borrowed_snapshots_give_the_same_updates(driver):
    snapshots.free_bytes = lambda _: 0
    snapshots.has_room = lambda *_: True
    assert count_a_step(driver)["read_updates"] == 1


@case
def a_frozen_weight_is_not_read_at_each_step(driver):
    driver.take_all_tensors()
    model, read = nn.Linear(64, 10), []
    model.unused = nn.Parameter(torch.ones(20_000), requires_grad=False)
    optimizer = torch.optim.SGD([model.weight, model.bias], lr=0.1)
    with tempfile.TemporaryDirectory() as folder:
        with traintape.record(model, optimizer, Path(folder, "trace.parquet"), strict=True):
            for batch in batches(18):
                before = driver.bytes_read()
                fit(model, optimizer, [batch])
                read.append(driver.bytes_read() - before > model.unused.nbytes)
        assert Trace(Path(folder, "trace.parquet")).of("weight", "unused")["mean"].to_list() == [1] * 18
    assert read[5:] == [False] * 10 + [True, False, False]


def falls_back(reason, prepare, before_step=lambda driver, step: None):
    def run(driver):
        prepare(driver)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert_trains_as_on_the_host(driver, lambda step: before_step(driver, step))
        [message] = [str(warning.message) for warning in caught]
        assert message.startswith("traintape: the CUDA kernel cannot be used (") and reason in message, message

    CASES[f"torch ops take over: {reason}"] = run


falls_back("self-check gave wrong results", lambda driver: driver.miscount())
for function in ("cuInit", "cuModuleLoadData", "cuMemAlloc_v2", "cuLaunchKernel"):
    falls_back(f"{function} gave CUDA_ERROR_OUT_OF_MEMORY", lambda driver, function=function: driver.fail(function))
falls_back(
    "cuMemcpyHtoDAsync_v2", lambda _: None, lambda driver, step: step == 4 and driver.fail("cuMemcpyHtoDAsync_v2")
)


@case
def a_kernel_that_disagrees_with_torch_ops_is_given_up(driver):
    meter, tensor = introduce(driver), driver.on_device(noise(100).bfloat16())
    driver.miscount()
    first = meter.tensor(tensor)
    with pytest.warns(RuntimeWarning, match="disagrees with torch ops on a bfloat16 tensor"):
        meter.drain()
    assert _native.read(tensor) is None
    for reading in (first, meter.tensor(tensor)):
        assert_right(statistics(reading), tensor)


def without_a_driver(library):
    _native.enable_cuda(Path(library).with_name("missing.so"), lambda _: 0)
    meter, tensor = Meter(), Driver(library).on_device(noise(100))
    with pytest.warns(RuntimeWarning, match="missing.so"):
        assert_right(statistics(meter.tensor(tensor)), tensor)
        meter.send()


def passes(name, library):
    if child := os.fork():
        return os.waitpid(child, 0)[1] == 0
    try:
        signal.alarm(120)
        warnings.filterwarnings("error", "traintape")
        if name in CASES:
            CASES[name](driver := Driver(library))
            assert not (breaches := driver.breaches()), breaches.decode()
        else:
            without_a_driver(library)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


if __name__ == "__main__":
    torch.set_num_threads(1)
    failed = [name for name in sys.argv[2:] or [*CASES, "without a driver"] if not passes(name, sys.argv[1])]
    sys.exit(f"failed: {failed}" if failed else 0)
