"""A trace so long that the analyzer loads the tensors of only some steps."""

import contextlib
import os
import pty
import re
import signal
import subprocess
import termios
import time

import polars as pl
import pytest
import torch
from torch import nn

import traintape
from harness import ANALYZE, digits, fit, mlp, report

STEPS, CUT_AT, NAN_AT = 1200, 803, 1001


@pytest.fixture(scope="module")
def long_trace(tmp_path_factory):
    """A real run with two late faults, and a copy of it that is padded to 3.6 million rows with buffers."""
    folder, (images, labels) = tmp_path_factory.mktemp("long"), digits()
    torch.manual_seed(0)
    model = mlp(nn.ReLU(), nn.Linear(32, 32), nn.ReLU())
    optimizer = torch.optim.Adam(model.parameters())
    with traintape.record(model, optimizer, folder / "short.parquet", strict=True):
        for step in range(STEPS):
            if step == CUT_AT:
                model[1].register_forward_hook(lambda module, inputs, output: output.detach())
            if step == NAN_AT:
                model[3].register_forward_hook(lambda module, inputs, output: (output - 1).sqrt())
            chosen = torch.randint(len(images), (16,))
            fit(model, optimizer, [(images[chosen], labels[chosen])])
    rows = pl.read_parquet(folder / "short.parquet")
    buffers = pl.DataFrame({"name": [f"buffer{number}" for number in range(3000)]})
    padding = pl.DataFrame({"step": range(STEPS)}).join(buffers, how="cross").with_columns(kind=pl.lit("buffer"))
    pl.concat([rows, padding], how="diagonal").write_parquet(folder / "long.parquet")
    return folder / "short.parquet", folder / "long.parquet"


def test_late_faults_are_found_and_dated_as_in_the_whole_trace(long_trace):
    whole, thinned = map(report, long_trace)
    [remark] = thinned["run"]["skipped"]
    assert int(re.search(r"loaded for (\d+) of 1,200 steps", remark)[1]) < STEPS * 0.6
    whole, thinned = (
        [(finding["rule"], finding["first_step"], finding["where"]) for finding in found["findings"]]
        for found in (whole, thinned)
    )
    assert thinned == whole
    assert [finding[:2] for finding in thinned[:2]] == [("missing-gradient", CUT_AT), ("non-finite", NAN_AT)]


def test_work_that_takes_a_second_shows_progress_on_a_terminal(long_trace):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 80))
    command = [ANALYZE, long_trace[1], "--no-plots", "--steps", "..10"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=theirs, env={"TERM": "xterm"}) as process:
        os.close(theirs)
        # However fast the machine is, the work lasts more than a second.
        time.sleep(0.1)
        process.send_signal(signal.SIGSTOP)
        time.sleep(1)
        process.send_signal(signal.SIGCONT)
        shown = b""
        with contextlib.suppress(OSError):  # Linux ends a terminal's output with an error.
            while more := os.read(ours, 1 << 16):
                shown += more
        assert b"no fault found" in process.stdout.read()
    os.close(ours)
    assert re.search(rb"(surveying|reading) .*\d+%", shown)
    assert shown.endswith(b"\x1b[2K"), "the bar is not cleared"
