"""The trace as a file: how runs end, and who can read it."""

import os

import duckdb
import pandas
import pyarrow.parquet
import pytest
import torch

import traintape
from harness import Trace, analyze, batches, fit, mlp, ordinary, report, with_private
from traintape._runtime.open_tapes import flush_all


def test_pyarrow_polars_duckdb_and_pandas_read_the_same_rows(recorded):
    trace = recorded(ordinary(mlp))
    expected = (len(trace.rows), pytest.approx(trace.rows["l2"].sum()))
    table, frame = pyarrow.parquet.read_table(trace.path), pandas.read_parquet(trace.path)
    assert (len(table), sum(norm or 0 for norm in table["l2"].to_pylist())) == expected
    assert (len(frame), frame["l2"].sum()) == expected
    assert duckdb.sql(f"select count(*), sum(l2) from '{trace.path}'").fetchall() == [expected]


def test_recording_ends_with_one_line(recorded, capfd):
    trace = recorded(ordinary(mlp))
    assert tuple(capfd.readouterr()) == (
        "",
        f"traintape: recorded 3 steps to {trace.path}; next: analyze {trace.path}\n",
    )
    assert sorted(os.listdir(trace.path.parent)) == with_private("trace.parquet")


def test_a_trace_holds_no_path(recorded):
    trace = recorded(ordinary(mlp))
    assert not trace.rows["detail"].str.contains("/").any()


@pytest.mark.parametrize(
    ("error", "reason"), [(ValueError, "exception"), (KeyboardInterrupt, "exception"), (SystemExit, "exit")]
)
def test_the_unfinished_step_is_kept(error, reason, path):
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    with pytest.raises(error), traintape.record(model, optimizer, path):
        fit(model, optimizer, batches(2))
        model(batches(1)[0][0]).sum().backward()
        raise error
    trace = Trace(path)
    assert trace.steps == 2
    assert (len(trace.of("output", step=2)), len(trace.of("grad", step=2)), len(trace.values("loss"))) == (4, 4, 3)
    assert trace.details("run", "end")[0]["reason"] == reason
    assert report(path)["run"]["steps"] == 3


def test_stopping_in_a_finally_block_tells_of_the_exception_but_not_of_an_earlier_one(path):
    with pytest.raises(ValueError):
        try:
            traintape.start(mlp(), None, path)
            raise ValueError
        finally:
            traintape.stop()
            traintape.record(mlp(), None, path.with_name("later.parquet")).close()
    assert Trace(path).details("run", "end")[0]["exception"] == "ValueError"
    assert Trace(path.with_name("later.parquet")).details("run", "end")[0]["reason"] == "finished"


def test_an_exception_is_traced_to_its_module(path):
    model = mlp()
    with pytest.raises(RuntimeError), traintape.record(model, None, path):
        model(torch.ones(2, 5))
    assert "ended by RuntimeError in layer 0" in analyze(path, "--no-plots").stdout


def test_a_finished_trace_is_moved_aside(recorded, path):
    first = recorded(ordinary(mlp)).path.read_bytes()
    recorded(ordinary(mlp, batches(1)))
    assert path.with_name("trace.1.parquet").read_bytes() == first
    assert Trace(path).steps == 1


def test_a_live_trace_keeps_its_path(path):
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    with traintape.record(model, optimizer, path) as first:
        fit(model, optimizer, batches(1))
        with traintape.record(model, optimizer, path) as second:
            fit(model, optimizer, batches(2))
    assert (first.path, second.path) == (path, path.with_name("trace.1.parquet"))
    assert (Trace(first.path).steps, Trace(second.path).steps) == (3, 2)


def test_a_long_run_is_thinned_but_keeps_its_scalars_its_first_nan_and_its_end(path):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    images, labels = (part[:4] for part in batches(1)[0])
    with traintape.record(model, optimizer, path, max_size="1.5MB", strict=True):
        for step in range(3000):
            if step % 200 == 0:
                flush_all()  # As a slower run would be, it is written in small parts.
            fit(model, optimizer, [(images + (torch.nan if step == 2700 else step), labels)])
    trace = Trace(path)
    assert path.stat().st_size < 1_500_000
    assert len(trace.values("loss")) == 3000
    kept = set(trace.of("update")["step"])
    assert kept <= set(trace.of("batch")["step"])
    assert kept == set(trace.of("output")["step"]) >= {*range(100), *range(2685, 2717), *range(2984, 3000)}
    assert len(kept & set(range(2200, 2600))) <= 100
    assert trace.details("run", "thinned")[0]["every"] == 4
    assert report(path)["run"]["thinned_from"] == trace.of("run", "thinned")["step"][0]
    assert "step 2700, in the batch's inputs" in analyze(path, "--no-plots", "--only=non-finite").stdout
