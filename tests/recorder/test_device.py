"""The device path: without a GPU on the meta device and a simulated one, and on CUDA where there is one."""

import json
import os

import pytest
import torch
import torch.nn.functional as F
from polars.testing import assert_frame_equal
from torch import nn

import traintape
from harness import PROGRAMS, ROOT, Trace, batches, mlp, python

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def assert_same_numbers(on_device, on_host, tolerance):
    def measured(trace):
        rows = trace.rows
        of_the_process = ["memory", "device_memory", "generator", "samples_at_hand"]
        is_timed = rows["kind"].is_in(["pass", "step"]) | rows["name"].is_in(of_the_process)
        # Units are looked at once a layer's first numbers have arrived, so their history is shorter.
        has_numbers = rows["numel"].is_not_null() & (rows["kind"] != "units")
        return rows.filter(~is_timed & has_numbers).drop("run", "order", "optimizer", "detail", "fingerprint")

    assert_frame_equal(measured(on_device), measured(on_host), rel_tol=tolerance, abs_tol=tolerance / 100)
    assert on_device.samples(None) == on_host.samples(None)


def train(model, optimizer, data):
    for images, labels in data:
        optimizer.zero_grad()
        F.cross_entropy(model(images), labels).backward()
        optimizer.step()


def test_nothing_reads_a_value_on_the_meta_device(path):
    """There, `item`, `tolist`, `nonzero` and copies to the host all raise."""
    model = mlp(nn.BatchNorm1d(32), nn.ReLU()).to("meta")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with traintape.record(model, optimizer, path, strict=True):
        train(model, optimizer, [(images.to("meta"), labels.to("meta")) for images, labels in batches(3)])
    trace = Trace(path)
    assert trace.steps == 3
    assert {detail["device"] for detail in trace.details("tensor")} == {"meta"}
    assert trace.details("run", "end")[0]["dropped_rows"] > 100


def test_a_simulated_device_sends_one_small_copy_a_step_and_is_never_waited_for(tmp_path):
    paths = tmp_path / "host.parquet", tmp_path / "device.parquet"
    environment = os.environ | {"PYTHONPATH": str(ROOT / "tests")}
    seen = json.loads(python(PROGRAMS / "simulated_device.py", *paths, env=environment).stdout)
    assert (seen["blocking"], seen["waits"], seen["threads"]) == ([], 0, 2)
    assert len(seen["copies"]) == 6
    assert max(seen["copies"]) < 16 * 32, "an activation would have this many elements"
    on_host, on_device = map(Trace, paths)
    assert_same_numbers(on_device, on_host, 1e-5)
    assert on_device.values("3", "units") == on_host.values("3", "units")[3:] == [0.25] * 3


def on(device, record, data):
    torch.manual_seed(0)
    model = mlp(nn.BatchNorm1d(32), nn.Tanh()).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    data = [(images.to(device), labels.to(device)) for images, labels in data]
    with record(model, optimizer):
        if device == "cuda":
            torch.cuda.set_sync_debug_mode("error")
        try:
            train(model, optimizer, data)
        finally:
            if device == "cuda":
                torch.cuda.set_sync_debug_mode("default")
    return model


@needs_cuda
def test_cuda_keeps_its_bits_never_synchronises_and_gives_the_cpus_numbers(recorded):
    on_device = recorded(lambda record: on("cuda", record, batches(5)))
    assert {detail["device"] for detail in on_device.details("tensor")} == {"cuda:0"}
    on_host = recorded(lambda record: on("cpu", record, batches(5)))
    # A bias before a norm layer gets rounding noise for a gradient, whose zeros differ.
    for trace in (on_device, on_host):
        trace.rows = trace.rows.filter(trace.rows["name"] != "0.bias").drop("zero_count")
    assert_same_numbers(on_device, on_host, 1e-3)


@needs_cuda
def test_cuda_work_on_a_side_stream_is_measured_after_it_is_done(path):
    model, side = nn.Linear(4096, 4096).cuda(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with traintape.record(model, None, path, strict=True), torch.cuda.stream(side):
        output = model(torch.randn(4096, 4096, device="cuda"))
    torch.cuda.synchronize()
    assert Trace(path).row("output")["l2"] == pytest.approx(output.double().norm().item(), rel=1e-5)
