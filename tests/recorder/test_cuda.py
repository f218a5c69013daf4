"""The CUDA kernel without a GPU: its source behind a stand-in for the driver, and its PTX through NVIDIA's compiler."""

import os
import runpy
from unittest import mock

import pytest
import torch
from torch import nn

import cuda_stand_in
import traintape
from harness import PROGRAMS, ROOT, Trace, batches, fit, mlp, python, run
from traintape._capture.parameters import Parameters
from traintape._measure import backends

needs_nvidia_tools = pytest.mark.skipif(not cuda_stand_in.nvidia_tools(), reason="PyTorch has them on Linux only")


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    return cuda_stand_in.build(tmp_path_factory.mktemp("cuda") / "driver.so")


@needs_nvidia_tools
def test_the_kernel_and_its_launches_on_the_stand_in(stand_in):
    paths = os.pathsep.join([str(ROOT / "tests"), str(ROOT / "tests" / "recorder"), os.environ.get("PYTHONPATH", "")])
    python(PROGRAMS / "on_cuda.py", stand_in, env=os.environ | {"PYTHONPATH": paths})


@needs_nvidia_tools
def test_gpt2_and_the_bfloat16_loop_meet_the_countable_targets(stand_in):
    printed = python(ROOT / "bench" / "cuda_counts.py", "--stand-in", stand_in).stdout
    assert printed.count("recording adds") == printed.count("16-byte loads") == 2


@needs_nvidia_tools
def test_the_shipped_ptx_is_of_this_source_and_is_valid_for_the_oldest_gpus(tmp_path):
    compiler = runpy.run_path(str(ROOT / "recorder" / "core" / "compile_kernel.py"))
    assert compiler["PTX"].read_text().startswith(compiler["first_line"]() + compiler["HEADER"]), "run `make ptx`"
    ptxas = cuda_stand_in.nvidia_tools() / "bin" / "ptxas"
    run(ptxas, "--gpu-name=sm_60", "--opt-level=0", compiler["PTX"], "-o", tmp_path / "kernel.cubin")


def test_a_replayed_graph_is_reported_as_unseen(path, monkeypatch):
    replayed, model = [], mlp()
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replayed.append(graph))
    with traintape.record(model, None, path, strict=True):
        for graph in "ab":
            torch.cuda.CUDAGraph.replay(graph)
    assert (replayed, Trace(path).unseen) == (["a", "b"], {"CUDA graphs"})


def test_memory_and_generators_are_those_of_the_models_devices(path, monkeypatch):
    asked, devices = set(), [torch.device("cuda:1"), torch.device("cuda:2")]

    def state(device):
        asked.add(device)
        return torch.tensor([device.index], dtype=torch.uint8)

    def memory(device):
        return {kind: {"all": {"current": 10**device.index}} for kind in ("allocated_bytes", "reserved_bytes")}

    cuda = mock.Mock(["is_initialized", "current_device"], get_rng_state=state, memory_stats_as_nested_dict=memory)
    cuda.current_device.return_value = 0
    known = {torch.device("cuda", index): backends.Backend(torch.device("cuda", index)) for index in range(3)}
    for backend in known.values():
        backend.module = cuda
    monkeypatch.setattr(backends, "_backends", known)
    monkeypatch.setattr(backends, "_lazy_backends", lambda *_: [("cuda", cuda)])
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    found = []
    monkeypatch.setattr(Parameters, "devices", property(lambda _: devices, lambda _, own: found.append(own)), False)
    model = nn.Linear(64, 10)
    with traintape.record(model, optimizer := torch.optim.SGD(model.parameters(), lr=0.1), path, strict=True):
        fit(model, optimizer, batches(1))
    assert found[-1] == [model.weight.device]
    assert (Trace(path).values("device_memory", "signal"), asked) == ([110], set(devices))
    assert list(backends.generator_states(devices)) == ["cpu", "cuda", "cuda:2"]
