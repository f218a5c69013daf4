"""A disk that is full, fails or stalls never stops training, and a long run does not fill it."""

import os
import signal

import polars as pl
import pytest

from harness import Trace, analyze, first_line, with_private
from puppets import wait_until


def warnings(puppet):
    return [line for line in puppet.stderr.splitlines() if "cannot write" in line]


def rows_of(start, front_end, folder, steps):
    """The rows and the weights of a run on a sound disk."""
    sound = start(front_end, folder / "sound")
    sound.record()
    weights = sound.tell(f"train {steps}", "weights")
    sound.end("return")
    return len(Trace(sound.path).rows), weights


@pytest.mark.parametrize("limit", ["folder", "file"])
def test_a_full_disk_keeps_the_first_steps_and_counts_the_rest(start, front_end, limit, tmp_path):
    rows, weights = rows_of(start, front_end, tmp_path, 400)
    puppet = start(front_end)
    puppet.fault("full", 90_000) if limit == "folder" else puppet.tell("limit 70000")
    puppet.record()
    assert (puppet.tell("train 400", "weights"), puppet.end("return")) == (weights, 0)
    (warning,) = warnings(puppet)
    assert ("No space left" if limit == "folder" else "too large") in warning
    assert sorted(os.listdir(puppet.disk)) == with_private("trace.parquet")
    trace = puppet.recovered()
    dropped = trace.details("run", "end")[0]["dropped_rows"]
    assert len(trace.rows) - len(trace.of("run", "dropped")) + dropped == rows
    assert set(range(20)) <= set(trace.of("update")["step"]) != set(range(400))
    assert f"{dropped} rows were dropped" in puppet.stderr
    text = analyze(puppet.path, "--no-plots").stdout
    assert f"{dropped:,} rows" in text
    missing = set(range(400)) - set(trace.rows.filter(pl.col("kind") != "run")["step"])
    assert f"but the trace has no rows for steps {min(missing)} to " in text.splitlines()[0]


@pytest.mark.parametrize("how", ["return", signal.SIGKILL], ids=["return", "kill"])
def test_recording_goes_on_when_a_failed_disk_comes_back(puppet, how):
    puppet.record()
    puppet.tell("train 5")
    puppet.wait_for_steps(5)
    puppet.fault("fail")
    puppet.tell("train 1")
    wait_until(lambda: warnings(puppet))
    puppet.tell("train 700")  # So many rows go to the writer at once.
    puppet.fault()
    puppet.tell("train 4")
    puppet.wait_for_steps(710)
    puppet.end(how)
    trace = Trace(puppet.path) if how == "return" else puppet.recovered()
    steps = set(trace.of("step")["step"])
    assert {0, 4, 709} <= steps and 5 not in steps
    dropped = trace.details("run", "dropped")[-1]["rows"]
    assert dropped > 0 and f"{dropped:,} rows" in analyze(puppet.path, "--no-plots").stdout
    assert len(warnings(puppet)) == 1


@pytest.mark.parametrize(
    ("fault", "how", "status"), [("fail", "exit 3", 3), ("stall", "exit 3", 3), ("stall", 15, -15)]
)
def test_a_disk_that_never_comes_back_holds_up_neither_training_nor_the_exit(puppet, fault, how, status):
    puppet.record()
    puppet.tell("train 5")
    puppet.wait_for_steps(5)
    puppet.fault(fault)
    puppet.tell("train 600")
    assert puppet.end(how) == status
    assert "(incomplete: " in puppet.stderr and "analyze recover" in puppet.stderr
    assert len(warnings(puppet)) == (fault == "fail")
    assert (puppet.run["steps"], puppet.run["complete"]) == (5, False)


def test_a_stall_that_passes_costs_nothing(puppet):
    puppet.record()
    puppet.fault("stall")
    puppet.tell("train 600")
    puppet.fault()
    assert (puppet.end("return"), puppet.ending["dropped_rows"], Trace(puppet.path).steps) == (0, 0, 600)


def test_a_path_that_cannot_be_written_fails_at_once_and_leaves_nothing(puppet):
    for path, remedy in [
        ("disk/absent/trace.parquet", "create its folder"),
        ("disk", "name a file in that folder"),
        ("/dev/null", "not a regular file"),
        (f"disk/{'x' * 250}", "a shorter name"),
    ]:
        assert remedy in puppet.tell(f"record {path}")
    puppet.fault("full", 0)
    assert "free some space" in puppet.record()
    assert os.listdir(puppet.disk) == []


def test_a_long_run_stays_within_its_size_and_keeps_its_scalars_its_first_nan_and_its_end(puppet):
    puppet.record("max_size=1300000")
    most = 0
    for command in [*["train 300"] * 7, "spoil", "train 99"]:
        puppet.tell(command)
        most = max(most, sum(entry.stat().st_size for entry in os.scandir(puppet.disk)))
    assert puppet.end(signal.SIGTERM) == -signal.SIGTERM
    assert most <= 1_300_000
    trace = Trace(puppet.path)
    assert len(trace.values("loss")) == 2200
    batches = trace.of("batch", "inputs")
    assert set(batches["step"]) >= {*range(trace.row("run", "thinned_batches", detail='{"every":4}')["step"]), 2100}
    assert batches["fingerprint"].n_unique() == len(batches)
    kept = set(trace.of("update")["step"])
    assert kept >= {*range(100), *range(2085, 2117), *range(2184, 2200)}
    assert len(kept & set(range(1600, 2000))) <= 100
    assert puppet.run["thinned_from"] == trace.of("run", "thinned")["step"][0]


def test_every_still_checks_each_steps_gradients(puppet):
    puppet.record("every=50")
    puppet.tell("train 60", "spoil", "train 45")
    puppet.end("return")
    trace = Trace(puppet.path)
    assert set(trace.of("grad")["step"]) == {0, 50, *range(60, 77), 100}
    assert set(trace.of("output")["step"]) == {0, 50, *range(61, 77), 100}
    assert trace.of("grad", step=60).filter(pl.col("nan_count") > 0)["name"].to_list() == ["head.bias"]
    line = first_line(puppet.path, status=1)
    assert "non-finite" in line and "step 60" in line and "head" in line
