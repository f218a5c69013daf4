"""CUDA, MPS, XPU and a backend without events, through stand-ins with their real signatures."""

import json
import math
import os

import pytest
import torch
from test_device import assert_same_numbers

from harness import PROGRAMS, ROOT, Trace, python
from traintape import _native
from traintape._measure import pieces
from traintape._measure.transfer import Outbox

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def on_backends(tmp_path_factory):
    folder = tmp_path_factory.mktemp("backends")
    paths = os.pathsep.join([str(ROOT / "tests"), os.environ.get("PYTHONPATH", "")])
    return folder, json.loads(
        python(PROGRAMS / "on_backends.py", folder, env=os.environ | {"PYTHONPATH": paths}).stdout
    )


@pytest.mark.parametrize("kind", ["cuda", "mps", "xpu", "bare"])
def test_each_backend_gives_the_cpus_numbers_and_is_never_waited_for(on_backends, kind):
    folder, seen = on_backends
    assert (seen[kind]["blocking"], seen[kind]["waits"], len(seen[kind]["copies"])) == ([], 0, 6)
    trace = Trace(folder / f"{kind}.parquet")
    assert trace.unseen == set() and len(trace.of("update", "0.weight")) == 6
    assert_same_numbers(trace, Trace(folder / "host.parquet"), 1e-5)


@pytest.mark.parametrize("kind", ["cuda", "mps", "xpu"])
def test_a_check_restores_the_devices_generator(on_backends, kind):
    assert on_backends[1][kind]["restores"]


WAVE = torch.arange(6 * 50 * 37).square().sin().view(6, 50, 37)
SPOILT = WAVE.round(decimals=1).masked_fill(WAVE > 0.9, math.nan).masked_fill(WAVE < -0.9, -math.inf)
SPOILT[0] = math.nan


@pytest.mark.parametrize("size", [20, 1000])
@pytest.mark.parametrize(
    "tensor",
    [WAVE + 100, WAVE.cumsum(0) * 1e30, WAVE.permute(2, 0, 1), WAVE[:, ::2], WAVE[0, 0].expand(9, 37), SPOILT],
)
def test_small_pieces_give_the_same_numbers(monkeypatch, tensor, size):
    monkeypatch.setitem(pieces._sizes, CPU, size)
    outbox = Outbox(CPU)
    found, expected = dict(outbox.moments(tensor, of=tensor).statistics()), dict(_native.read(tensor).statistics())
    expected["mean_abs"] = tensor[tensor.isfinite()].double().abs().mean().item()
    assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-4, abs=1e-6, nan_ok=True)
    assert outbox.samples(tensor).fingerprints() == _native.read_samples(tensor).fingerprints()
