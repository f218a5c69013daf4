"""Runs that shard the parameters or split the model, on the real libraries, against runs that do neither.

Starting two ranks takes longer than training them, so each test trains many cases in one pair of processes.
"""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from harness import PROGRAMS, Trace, alarms, free_port, python, report

pytestmark = pytest.mark.usefixtures("in_a_folder_of_its_own")
PROGRAM, RANKS, STEPS = PROGRAMS / "sharded.py", (0, 1), 12


def results(mode, folder="."):
    return [json.loads(Path(folder, f"{mode}.rank{rank}.json").read_text()) for rank in RANKS]


def on_two_ranks(*arguments, cwd="."):
    """Returns what the first rank wrote to stderr. Without torchrun, one process less has to import PyTorch."""
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2", "OMP_NUM_THREADS": "1"}

    def run(rank):
        return python(*arguments, cwd=cwd, env=os.environ | job | dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank)))

    with ThreadPoolExecutor(len(RANKS)) as threads:
        first, _ = threads.map(run, RANKS)
    return first.stderr


def record_and_compare(*cases):
    """Each case must have the same losses, weights and number of collectives with and without recording."""
    messages = on_two_ranks(PROGRAM, "compared", *cases)
    for of_rank in results("compared"):
        assert list(of_rank) == list(cases)
        for case, (bare, recorded) in of_rank.items():
            assert bare == recorded, case
    return messages


def launch_and_compare(case):
    """Records a case that has been run already into the folder "launched"."""
    Path("launched").mkdir()
    on_two_ranks("-m", "traintape", "--strict", PROGRAM, "plain", case, cwd="launched")
    for launched, compared in zip(results("plain", "launched"), results("compared"), strict=True):
        assert launched[case][0] == compared[case][0]


def traces(case):
    return [Trace(f"{case}/trace.rank{rank}.parquet") for rank in RANKS]


def merged(case):
    """The parameters' rows, put together from one rank for each shard."""

    def rows_of(trace):
        described = trace.of("tensor", role="weight").select("name", "detail").rows()
        shards = {name: json.loads(detail)["parameter"].get("shard", -1) for name, detail in described}
        rows = trace.rows.filter(pl.col("kind").is_in(["initial_weight", "grad", "weight", "update"]))
        return rows.with_columns(shard=pl.col("name").replace_strict(shards))

    keys = ["kind", "name", "step"]
    rows = pl.concat(map(rows_of, traces(case))).unique([*keys, "shard"], keep="first")
    # An unused parameter's gradient is missing under DDP, and zeros in a flat buffer.
    rows = rows.filter((pl.col("kind") != "grad") | ~pl.col("name").str.starts_with("unused"))
    norm = (pl.col("l2") ** 2).sum().sqrt()
    return rows.group_by(keys).agg(pl.col("numel").sum(), norm, pl.col("min").min(), pl.col("max").max()).sort(keys)


def assert_same_parameters(case, reference, tolerance=2e-3):
    assert_frame_equal(merged(case), merged(reference), rel_tol=tolerance, abs_tol=tolerance / 10)


def assert_healthy_like(case, reference, tolerance=1e-4):
    found, expected = report(case), report(reference)["run"]
    assert [finding["rule"] for finding in found["findings"] if finding["severity"] != "note"] == [], case
    for key in ("steps", "ranks", "parameters_with_gradient", "parameters_updated"):
        assert found["run"][key] == expected[key], (case, key)
    [loss], [expected_loss] = found["run"]["losses"], expected["losses"]
    for end in ("first", "last"):
        assert loss[end] == pytest.approx(expected_loss[end], rel=tolerance), case
    assert found["run"]["gradient_norm"] == pytest.approx(expected["gradient_norm"], rel=tolerance), case


def assert_losses_are_the_programs(case):
    for trace, of_rank in zip(traces(case), results("compared"), strict=True):
        losses = of_rank[case][0]["losses"]
        count = len(losses) // STEPS
        means = [sum(losses[step * count :][:count]) / count for step in range(STEPS)] if count else []
        assert trace.values("loss") == pytest.approx(means, rel=1e-5), case


def assert_clipping_is_reported_for_the_whole_model(case):
    [finding] = alarms(case)
    norm = sorted(Trace("ddp-crushed/trace.rank0.parquet").values("grad_after", "signal"))[STEPS // 2]
    assert finding["rule"] == "over-clipping" and "the threshold is 1e-9" in finding["message"]
    assert finding["evidence"]["share_kept"] == pytest.approx(1e-9 / norm, rel=0.05)


def test_fsdp1_agrees_with_ddp():
    exact = ["fsdp1", "fsdp1-orig-grad-op", "fsdp1-no-sync", "fsdp1-hybrid", "fsdp1-no-shard"]
    faulty = ["fsdp1-stale", "fsdp1-same-data", "fsdp1-crushed"]
    record_and_compare("ddp", "ddp-crushed", *exact, "fsdp1-half", *faulty, "mpi")
    launch_and_compare("fsdp1")
    for case in [*exact, "launched"]:
        assert_same_parameters(case, "ddp")
        assert_healthy_like(case, "ddp")
    assert_healthy_like("fsdp1-half", "ddp", tolerance=1e-2)
    for case in ("fsdp1-no-sync", "fsdp1-half"):
        assert_losses_are_the_programs(case)
    assert set(traces("fsdp1-half")[1].values("loss_scale", "signal")) == {1024}

    parts = [trace.row("grad", "blocks.0.up.bias", step=3)["numel"] for trace in traces("fsdp1")]
    assert parts == [3, 15]
    assert alarms("fsdp1/trace.rank1.parquet") == []
    assert [finding["rule"] for finding in alarms("fsdp1-stale")] == ["stale-gradient"]
    assert [finding["rule"] for finding in alarms("fsdp1-same-data")] == ["rank-duplicate-data"]
    assert_clipping_is_reported_for_the_whole_model("fsdp1-crushed")

    # Under MPI both ranks have the same batches, which shows only if they agree on the run and on its key.
    assert [finding["rule"] for finding in alarms("mpi")] == ["rank-duplicate-data"]


def test_deepspeed_agrees_with_ddp():
    exact, half = ["zero0", "zero1", "zero2", "zero2-direct", "zero3"], ["zero0-half", "zero1-half"]
    others = ["zero2-scaled", "zero2-crushed", "zero2-unknown", "zero-pipeline"]
    messages = record_and_compare("ddp", "ddp-crushed", "alone", *exact, *half, *others)
    launch_and_compare("zero3")
    for case in [*exact, "launched"]:
        assert_same_parameters(case, "ddp")
        assert_healthy_like(case, "ddp")
    for case in half:
        assert_healthy_like(case, "ddp", tolerance=0.1)
    assert_healthy_like("zero-pipeline", "alone")
    for case in ("zero1", "zero2-direct", "zero2-scaled"):
        assert_losses_are_the_programs(case)
    assert_clipping_is_reported_for_the_whole_model("zero2-crushed")

    # The first loss scales are too large for float16.
    scaled, plain = traces("zero2-scaled")[0], traces("ddp")[0]
    assert scaled.values("loss_scale", "signal")[:2] == [2**18, 2**17]
    assert scaled.row("step", step=0)["role"] == "skipped" and scaled.row("step", step=STEPS - 1)["role"] is None
    at_output = [trace.row("grad_output", "", step=0)["l2"] for trace in (scaled, plain)]
    assert at_output[0] == pytest.approx(at_output[1], rel=1e-2) and alarms("zero2-scaled") == []

    assert "this version or setting of DeepSpeed keeps parameters where they cannot be read" in messages
    unknown = traces("zero2-unknown")[1]
    assert (unknown.steps, unknown.unseen, unknown.names("grad")) == (STEPS, {"parameters"}, set())
    assert alarms("zero2-unknown") == []


def test_runs_that_split_the_model_or_the_sequence_have_the_loss_of_one_process_and_no_warning():
    cases = ["tensor-loss", "context", "pipeline-1f1b", "pipeline-zero-bubble", "pipeline-by-hand"]
    record_and_compare("alone", *cases)
    for case in cases:
        assert_healthy_like(case, "alone")
        assert_losses_are_the_programs(case)
        for trace in traces(case):
            assert set(trace.of("pass")["phase"]) == {"train"} and trace.of("grad_output")["step"].n_unique() == STEPS
    for case in cases[:2]:
        assert_same_parameters(case, "alone")
    assert traces("tensor-loss")[0].details("criterion")[0]["classes"] == 6
    first_stage, last_stage = traces("pipeline-1f1b")
    for rows in (first_stage.of("batch", "inputs"), last_stage.of("batch", "targets")):
        assert len(rows) == 4 * STEPS and rows["numel"].n_unique() == 1
    # The schedule divides the gradients by the number of micro-batches only after the last one.
    stages = [trace.of("signal", "grad_after", step=0)["value"][-1] for trace in traces("pipeline-1f1b")]
    assert abs(complex(*stages)) == pytest.approx(report("alone")["run"]["gradient_norm"]["first"], rel=1e-4)
