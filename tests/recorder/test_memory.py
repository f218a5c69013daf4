"""A run that fits without the recorder fits with it, and at worst goes without its updates."""

import json
import os
import sys

import pytest
import torch
import torch.nn.functional as F
from polars.testing import assert_frame_equal

from harness import PROGRAMS, ROOT, Trace, batches, mlp, ordinary, python
from traintape import _native


@pytest.fixture(scope="module")
def on_tight_devices(tmp_path_factory):
    """The program itself requires that each recorded run fits, and ends on the bare run's bits."""
    paths = os.pathsep.join([str(ROOT / "tests"), os.environ.get("PYTHONPATH", "")])
    done = python(
        PROGRAMS / "tight_device.py", tmp_path_factory.mktemp("tight"), env=os.environ | {"PYTHONPATH": paths}
    )
    return json.loads(done.stdout)


@pytest.mark.parametrize(
    ("case", "steps", "updates"),
    [
        *((f"{kind} optimizer state 0.25", 2, 0) for kind in ("cuda", "mps", "xpu", "bare")),
        *((f"{kind} longer batch 0.25", 3, 3) for kind in ("cuda", "mps", "bare")),
        ("cuda activations 0.25", 2, 2),
        ("cuda by hand 0.25", 2, 2),
        ("cuda optimizer state 1000", 2, 2),
    ],
)
def test_a_run_fits_on_a_tight_device(on_tight_devices, case, steps, updates):
    trace, warnings = Trace(on_tight_devices[case]["trace"]), on_tight_devices[case]["warnings"]
    for kind in ("output", "grad_output", "grad", "weight"):
        assert trace.of(kind, "2" if "output" in kind else "2.weight")["l2"].count() == steps
    assert (trace.of("update", "2.weight")["l2"] > 0).sum() == updates
    assert (trace.unseen, len(warnings)) == ((set(), 0) if updates else ({"updates"}, 1))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_run_fits_under_a_limit_on_the_process(tmp_path):
    """The weights take 64 MB. The peak is the optimizer's, or a later batch's, which leaves room during the steps."""
    # Otherwise each thread reserves address space, and freed tensors may stay in the heap.
    environment = os.environ | {"MALLOC_ARENA_MAX": "1", "MALLOC_MMAP_THRESHOLD_": "1000000", "OMP_NUM_THREADS": "1"}
    python(PROGRAMS / "tight_host.py", tmp_path, 0, 512, env=environment)
    for last_batch, updates in ((0, 0), (512, 2)):
        trace = Trace(tmp_path / f"{last_batch}.parquet")
        assert (len(trace.of("weight", "0.weight")), len(trace.of("update", "0.weight"))) == (2, updates)
        assert trace.unseen == (set() if updates else {"updates"})


def free_memory(monkeypatch, times_the_weights):
    size = sum(weight.numel() * 4 for weight in mlp().parameters())
    monkeypatch.setattr(_native, "free_host_bytes", lambda: times_the_weights * size)


@pytest.mark.parametrize("every", [1, 2])
def test_borrowed_snapshots_give_the_updates_of_kept_ones(recorded, monkeypatch, every):
    kept = recorded(ordinary(mlp, batches(5)), every=every).of("update")
    free_memory(monkeypatch, 10)
    borrowed = recorded(ordinary(mlp, batches(5)), every=every).of("update")
    assert 0 in kept["step"]
    assert_frame_equal(*(rows.select("step", "name", "l2", "mean", "max") for rows in (kept, borrowed)))


def test_a_step_that_creates_state_needs_more_room_than_later_ones(recorded, monkeypatch):
    free_memory(monkeypatch, 5)
    with pytest.warns(RuntimeWarning, match="too little free memory to copy the weights"):
        assert recorded(ordinary(mlp)).of("update", "0.weight")["step"].to_list() == [1, 2]


@pytest.mark.parametrize(("optimizer_class", "updates"), [(torch.optim.Adam, 2), (torch.optim.LBFGS, 0)])
@pytest.mark.filterwarnings("ignore:traintape. steps with no memory")
def test_no_snapshot_is_borrowed_while_a_closure_runs(recorded, monkeypatch, optimizer_class, updates):
    def train(record):
        model = mlp()
        optimizer = optimizer_class(model.parameters())

        def closure():
            optimizer.zero_grad()
            loss = F.cross_entropy(model(images), labels)
            loss.backward()
            return loss

        with record(model, optimizer):
            for _ in range(2):
                optimizer.step(closure)
        return model

    [(images, labels)] = batches(1)
    free_memory(monkeypatch, 10)
    trace = recorded(train)
    assert (len(trace.of("update", "0.weight")), trace.unseen) == (updates, set() if updates else {"updates"})


def test_the_probe_is_skipped_where_it_would_not_fit(recorded, monkeypatch):
    free_memory(monkeypatch, 1)
    trace = recorded(ordinary(mlp), probe=True, updates=False)
    [result] = trace.probed("batch_independence")
    assert result["passed"] is None and "too little free memory" in result["notes"][0]
