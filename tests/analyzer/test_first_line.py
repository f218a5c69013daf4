"""The first line claims no more than the trace shows, and leaves out no crash."""

import contextlib

import polars as pl
import pytest
import torch
from torch import nn

import traintape
from harness import ROOT, alarms, analyze, batches, first_line, fit, mlp, report
from traintape._runtime.open_tapes import flush_all

SPOILT_AT = 13


class Spoils(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x.log() if self.calls > SPOILT_AT else x.relu()


class Named(nn.Module):
    def __init__(self, **layers):
        super().__init__()
        for name, layer in layers.items():
            self.add_module(name, layer)

    def forward(self, x):
        return nn.Sequential.forward(self.children(), x)


def record(path, model, data, **options):
    optimizer = torch.optim.Adam(model.parameters())
    with contextlib.suppress(RuntimeError), traintape.record(model, optimizer, path, strict=True, **options):
        fit(model, optimizer, data)
    return path


@pytest.fixture(scope="module")
def spoilt(tmp_path_factory):
    path = record(tmp_path_factory.mktemp("spoilt") / "trace.parquet", mlp(Spoils()), batches(20))
    assert first_line(path).endswith(f"at step {SPOILT_AT}, in the forward pass of layer 1")
    return pl.read_parquet(path)


def test_a_nan_between_measured_steps_blames_no_place(path):
    record(path, mlp(Spoils()), batches(20), every=10)
    assert first_line(path).endswith(f"at step {SPOILT_AT}, in the loss or on the way there")
    assert "measured every 10 steps" in analyze(path, "--no-plots").stdout


CUTS = {
    "the steps before": (lambda rows: rows.filter(pl.col("step") >= 16), "at step 16, where the trace begins"),
    "the order": (lambda rows: rows.drop("order").reverse(), f"at step {SPOILT_AT}, in one of the layers"),
}


@pytest.mark.parametrize("cut", CUTS)
def test_a_cut_trace_blames_no_place(cut, spoilt, path):
    change, words = CUTS[cut]
    change(spoilt).write_parquet(path)
    assert first_line(path).endswith(words) and alarms(path)[0]["where"] == []


def test_a_nan_loss_survives_pandas_and_the_loss_of_its_counts(spoilt, path):
    spoilt.select("step", "kind", "name", "l2", "value").to_pandas().to_parquet(path)
    assert first_line(path).startswith(f"error[non-finite]: NaN first appears at step {SPOILT_AT}")


@pytest.mark.parametrize(("command", "copy"), [("recover", "copy.parquet"), ("share", "copy.zip")])
def test_a_copy_makes_up_no_column_that_was_cut_away(command, copy, spoilt, path):
    spoilt.drop("numel", "nan_count", "inf_count", "zero_count").write_parquet(path)
    analyze(command, path, "-o", path.with_name(copy), status=0)
    original, copied = report(path), report(path.with_name(copy))
    assert "numel" in str(original["run"]["skipped"])
    assert all(original[part] == copied[part] for part in ("findings", "not_checked"))


def test_a_crash_comes_first_and_its_names_stay_text(path):
    model = Named(**{"<b>|x": nn.Linear(64, 10)})
    record(path, model, [*batches(3), (torch.ones(16, 5), None)])
    assert first_line(path) == "error[crashed]: the run crashed at step 3: RuntimeError in <b>|x"
    assert first_line(path, "--format", "markdown").endswith(r"RuntimeError in &lt;b&gt;\|x")
    analyze(path, "--no-plots", "--html", page := path.with_name("report.html"), status=1)
    assert "the run crashed" in page.read_text() and "<b>|x" not in page.read_text()


def test_a_killed_or_damaged_trace_is_not_called_healthy(path):
    torch.manual_seed(0)
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    with traintape.record(model, optimizer, path, strict=True):
        for first in (0, 15, 30):
            fit(model, optimizer, batches(first + 15, first=first))
            flush_all()
        journal = bytearray(path.read_bytes())
    assert first_line(path).startswith("no fault found in 45 steps, and it is learning")
    path.write_bytes(journal)
    assert first_line(path) == "no fault found in 45 steps, but the run was killed or is still running"
    journal[-100] ^= 1
    path.write_bytes(journal)
    assert first_line(path) == (
        "no fault found in 30 steps, but parts of the trace are damaged, and the run was killed or is still running"
    )


def test_anonymized_runs_with_other_layers_are_not_compared(tmp_path):
    for name, extra in (("good", {}), ("bad", {"extra": nn.Identity()})):
        model = Named(body=nn.Linear(64, 10), **extra, head=nn.Linear(10, 10))
        trace = record(tmp_path / f"{name}.parquet", model, batches(3))
        analyze("share", trace, "--anonymize", "-o", tmp_path / f"{name}.zip", status=0)
    for good in ("good.zip", "good.parquet"):
        assert "original traces" in analyze("compare", tmp_path / good, tmp_path / "bad.zip", status=2).stderr


def test_agreement_says_how_little_was_compared(path, tmp_path):
    healthy = ROOT / "samples" / "traces" / "healthy.parquet"
    pl.read_parquet(healthy).filter(pl.col("step").is_in([0, 5, 10])).write_parquet(path)
    assert first_line("compare", healthy, path).endswith("over steps 0 to 10 (only 3 of them in both traces)")
    stepless = record(tmp_path / "stepless.parquet", mlp(), [])
    assert "BAD has no training steps" in analyze("compare", healthy, stepless, status=2).stderr
