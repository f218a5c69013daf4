"""The rule `crashed`, and what `compare` says of a run that ended early."""

import contextlib
import json
import sys

import polars as pl
import pytest
import torch

import traintape
from harness import alarms, analyze, batches, first_line, fit, mlp, report


def record(path, steps=12, then=lambda model, optimizer: None, **options):
    torch.manual_seed(0)
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    with contextlib.suppress(BaseException), traintape.record(model, optimizer, path, strict=True, **options):
        fit(model, optimizer, batches(steps))
        then(model, optimizer)
    return path


def raising(error):
    def then(model, optimizer):
        raise error

    return then


def exiting(status):
    return lambda model, optimizer: sys.exit(status)


def misshapen(model, optimizer):
    fit(model, optimizer, [(torch.ones(16, 5), None)])


def spoilt(then):
    def spoil(model, optimizer):
        fit(model, optimizer, [(images * torch.nan, labels) for images, labels in batches(1)])
        then(model, optimizer)

    return spoil


@pytest.mark.parametrize(
    ("steps", "then", "said"),
    [
        (12, misshapen, "at step 12: RuntimeError in layer 0"),
        (12, raising(MemoryError), "after step 11: MemoryError"),
        (0, raising(KeyError), "before its first step: KeyError"),
        (12, exiting("no data"), "after step 11: a call to exit with status 1"),
    ],
)
def test_a_crash_is_an_error(steps, then, said, path):
    line = first_line(record(path, steps, then), status=1)
    assert line.startswith("error[crashed]: the run crashed") and line.endswith(said)
    assert first_line(path, "--ignore", "crashed", status=0).startswith("the run crashed")
    analyze("share", path, "--anonymize", "-o", path.with_name("report.zip"), status=0)
    assert first_line(path.with_name("report.zip"), status=1) == line


@pytest.mark.parametrize("then", [exiting(0), exiting(None), exiting(143), raising(KeyboardInterrupt)])
def test_a_run_that_was_told_to_stop_did_not_crash(then, path):
    assert alarms(record(path, then=then)) == []


def test_steps_before_the_crash_do_not_have_it(path):
    record(path, then=misshapen)
    assert alarms(path, "--steps", "..5") == [] != alarms(path, "--steps", "5..")


@pytest.mark.parametrize(
    ("then", "options", "cause"),
    [
        (exiting(0), {"on_non_finite": "stop"}, "non-finite"),
        (exiting(1), {}, "non-finite"),
        (raising(MemoryError), {}, None),
    ],
)
def test_a_crash_follows_the_finding_that_explains_it(then, options, cause, path):
    found = alarms(record(path, then=spoilt(then), **options))
    assert [(finding["rule"], finding["caused_by"]) for finding in found] == [("non-finite", None), ("crashed", cause)]


SIGTERM, ERROR = {"reason": "signal", "signal": "SIGTERM"}, {"reason": "exception", "exception": "RuntimeError"}


@pytest.mark.parametrize(
    ("ends", "severity"), [([(SIGTERM, 2), (ERROR, 1)], "error"), ([(SIGTERM, 1), (ERROR, 2)], "note")]
)
def test_the_rank_that_ended_first_decides(ends, severity, path):
    rows = pl.read_parquet(record(path))
    (folder := path.with_name("ranks")).mkdir()
    for rank, (end, time) in enumerate(ends):
        detail = pl.when(kind="run", name="end").then(pl.lit(json.dumps(end | {"time": time}))).otherwise("detail")
        rows.with_columns(rank=rank, detail=detail).write_parquet(folder / f"trace.rank{rank}.parquet")
    [finding] = report(folder, "--only", "crashed")["findings"]
    assert (finding["severity"], finding["ranks"]) == (severity, [1]) and "rank 0 ended by SIGTERM" in finding[
        "message"
    ]


@pytest.mark.parametrize(
    ("steps", "then", "reason", "said", "status"),
    [
        (8, raising(MemoryError), "crashed", "BAD crashed after step 7: MemoryError", 1),
        (12, exiting(3), "crashed", "BAD crashed after step 11: a call to exit with status 3", 1),
        (0, raising(KeyError), "crashed", "BAD crashed before its first step: KeyError", 1),
        (8, raising(KeyboardInterrupt), "stopped", "BAD was stopped early by KeyboardInterrupt, after 8 steps", 0),
        (8, exiting(0), "finished", "BAD finished earlier, after 8 steps", 0),
    ],
)
def test_compare_says_which_run_ended_early_and_why(steps, then, reason, said, status, tmp_path):
    good, bad = record(tmp_path / "good.parquet"), record(tmp_path / "bad.parquet", steps, then)
    done = analyze("compare", good, bad, status=status)
    assert said in done.stdout.split("\n\n")[0] and done.stderr == ""
    ended = {"run": "bad", "reason": reason, "steps": steps, "other_steps": 12, "message": said}
    assert report("compare", good, bad)["ended_early"] == ended
    assert said.replace("BAD", "GOOD") in analyze("compare", bad, good, "--no-plots", status=status).stdout
    assert "ended_early" not in report("compare", bad, bad)
