"""No trace and no other file is lost, on file systems that rename and lock in their own ways."""

import fcntl
import os
import signal

import polars as pl
import pytest
import torch

import traintape
from harness import Trace, batches, fit, mlp, python, report, with_private


def train(path, steps=3, **options):
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    with traintape.record(model, optimizer, path, strict=True, **options) as tape:
        fit(model, optimizer, batches(steps))
    return tape


@pytest.mark.parametrize("refuses_all", [0, 1])
def test_on_an_smb_share_each_run_ends_as_parquet(start, front_end, refuses_all):
    for steps in (5, 7):
        puppet = start(front_end)
        puppet.fault("smb", refuses_all)
        puppet.record("max_size=400000")  # So small a journal is compacted every few writes.
        for _ in range(steps):
            puppet.tell("train 60")
        assert puppet.end("return") == 0 and "incomplete" not in puppet.stderr
    assert (puppet.folder / "refused").exists() == refuses_all, "an open file was renamed"
    names = ["trace.1.parquet", "trace.parquet"]
    assert sorted(os.listdir(puppet.disk)) == with_private(*names)
    assert [report(puppet.disk / name)["run"]["steps"] for name in names] == [300, 420]
    assert len(Trace(puppet.path).values("loss")) > 100


def test_without_rename_a_run_is_resumed_twice(start, front_end):
    for first in (0, 10, 20):
        puppet = start(front_end)
        puppet.fault("bucket")
        puppet.record(f"start_step={first}")
        puppet.tell("train 10")
        assert puppet.end("return") == 0
    run = report(puppet.disk)["run"]
    assert (run["steps"], run["complete"], run["skipped"]) == (30, True, [])
    assert all(entry.stat().st_size > 0 and entry.name[0] != "." for entry in os.scandir(puppet.disk))


def test_without_rename_the_files_stay_within_their_size(puppet):
    puppet.fault("bucket")
    puppet.record("max_size=150000")
    puppet.tell(*["train 400"] * 4)
    puppet.end(signal.SIGTERM)
    assert sum(entry.stat().st_size for entry in os.scandir(puppet.disk)) <= 150_000
    assert puppet.run["end"]["signal"] == "SIGTERM"


def test_the_only_copy_that_a_killed_run_left_is_rescued(path):
    first = train(path).run_id
    path.rename(path.with_name(".trace.parquet.whole"))
    assert train(path, start_step=3).run_id == first
    assert (report(path.parent)["run"]["steps"], Trace(path.with_name("trace.1.parquet")).steps) == (6, 3)


def test_a_lock_that_a_dead_node_holds_splits_no_run(path):
    train(path)
    with path.open("a") as stale:
        fcntl.flock(stale, fcntl.LOCK_EX)
        ids = {train(path, 4).run_id, train(path, 4, start_step=4).run_id}
    ids.add(train(path, 4, start_step=8).run_id)
    run = report(path.parent)["run"]
    assert (ids, run["steps"]) == ({run["id"]}, 12)


@pytest.mark.parametrize("name", ["train.py", "data.parquet", "weights.pt"])
def test_a_file_that_is_no_trace_is_refused_and_stays(name, tmp_path):
    (tmp_path / "train.py").write_text("print('started')\n")
    pl.DataFrame({"step": [1], "label": [2]}).write_parquet(tmp_path / "data.parquet")
    torch.save(mlp().state_dict(), tmp_path / "weights.pt")
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    with pytest.raises(FileExistsError, match="that file is not a trace; choose another path"):
        train(tmp_path / name)
    done = python("-m", "traintape", "-o", name, "train.py", cwd=tmp_path, status=2)
    assert "that file is not a trace" in done.stderr and done.stdout == ""
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


@pytest.mark.parametrize("damage", [lambda whole: whole[:900], lambda whole: bytes(len(whole))], ids=["cut", "zeros"])
def test_a_trace_that_a_power_cut_has_spoilt_stops_no_requeued_job(damage, path):
    train(path)
    path.write_bytes(spoilt := damage(path.read_bytes()))
    train(path, start_step=3)
    assert (path.with_name("trace.1.parquet").read_bytes(), Trace(path).steps) == (spoilt, 3)
