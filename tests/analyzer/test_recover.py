"""`analyze recover`"""

import io
import itertools
import shutil
import struct

import polars as pl
import pytest
import torch
from polars.testing import assert_frame_equal

import traintape
from harness import ROOT, analyze, batches, fit, mlp, report
from traintape._runtime.open_tapes import flush_all

HEALTHY = ROOT / "samples" / "traces" / "healthy.parquet"


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    """A journal as a kill would leave it, its frames' rows by where they begin, and the closed trace's rows."""
    path, model = tmp_path_factory.mktemp("live") / "trace.parquet", mlp()
    optimizer = torch.optim.Adam(model.parameters())
    with traintape.record(model, optimizer, path, strict=True):
        for first in (0, 4, 8):
            fit(model, optimizer, batches(first + 4, first=first))
            flush_all()
        journal = path.read_bytes()
    starts = [8]
    while starts[-1] < len(journal):
        starts.append(starts[-1] + 16 + struct.unpack_from("<I", journal, starts[-1])[0])
    frames = {at: pl.read_parquet(io.BytesIO(journal[at + 16 : end])) for at, end in itertools.pairwise(starts)}
    return journal, frames, pl.read_parquet(path)


def recovered(path, content):
    path.write_bytes(content)
    path.chmod(0o444)
    before, output = path.stat().st_mtime_ns, path.with_name("out.parquet")
    text = analyze("recover", path, "-o", output, status=0).stdout
    assert (path.read_bytes(), path.stat().st_mtime_ns) == (content, before)
    assert sorted(path.parent.iterdir()) == [output, path]
    rows = pl.read_parquet(output)
    return text, rows.filter(pl.col("detail").fill_null("").str.contains("left out").not_()), output


def test_a_killed_runs_rows_become_plain_parquet(live, path):
    journal, _, whole = live
    text, rows, output = recovered(path, journal)
    assert_frame_equal(rows, whole.head(len(rows)))
    assert f"recovered {len(rows):,} rows (steps 0 to 11)" in text and "did not finish" in text
    assert "nothing that had been written" in text
    assert report(output)["run"] == report(path)["run"] and not report(output)["run"]["complete"]


def test_a_frame_that_was_cut_off_is_counted(live, path):
    journal, frames, _ = live
    text, rows, _ = recovered(path, journal[: max(frames) + 500])
    assert_frame_equal(rows, pl.concat(list(frames.values())[:-1]))
    assert "500 bytes at the end" in text
    assert report(path)["run"]["skipped"] == ["500 bytes at the end of trace.parquet, from a write that did not finish"]


def test_a_damaged_frame_costs_its_steps_and_the_copy_says_so(live, path):
    journal, frames, _ = live
    damaged, hit = bytearray(journal), [at for at, rows in frames.items() if 5 in rows["step"] or 6 in rows["step"]]
    for at in hit:
        damaged[at + 100] ^= 1
    text, rows, output = recovered(path, bytes(damaged))
    assert_frame_equal(rows, pl.concat(rows for at, rows in frames.items() if at not in hit))
    missing = sorted(set(range(12)) - set(rows["step"]))
    assert f"every row of steps {missing[0]} to {missing[-1]}" in text and "which were damaged" in text
    assert "which were damaged" in analyze(output, "--no-plots").stdout


def test_a_damaged_closed_file_gives_its_sound_row_groups(path):
    whole = pl.read_parquet(HEALTHY)
    whole.to_pandas().to_parquet(path, row_group_size=4000, write_page_checksum=True)
    damaged = bytearray(path.read_bytes())
    damaged[len(damaged) // 2 : len(damaged) // 2 + 2000] = bytes(2000)
    text, rows, _ = recovered(path, bytes(damaged))
    assert_frame_equal(rows, whole.filter(pl.col("order").is_in(rows["order"].implode())))
    assert 0 < len(rows) < len(whole) and f"{len(whole) - len(rows):,} rows of the original" in text


def test_a_sound_trace_loses_nothing(path):
    text, rows, _ = recovered(path, HEALTHY.read_bytes())
    assert_frame_equal(rows, pl.read_parquet(HEALTHY))
    assert "nothing that had been written" in text


def test_the_input_is_never_the_output_and_a_failure_leaves_no_file(path):
    shutil.copy(HEALTHY, path)
    (link := path.with_name("link.parquet")).symlink_to(path)
    for output in (path, link, path.parent / ".." / path.parent.name / path.name):
        assert "never overwritten" in analyze("recover", path, "-o", output, status=2).stderr
    assert "is not a file" in analyze("recover", path, "-o", path.parent, status=2).stderr
    assert "cannot write" in analyze("recover", path, "-o", path / "out.parquet", status=2).stderr
    assert path.read_bytes() == HEALTHY.read_bytes()
    path.write_text("<html>")
    analyze("recover", path, "-o", path.with_name("out.parquet"), status=2)
    assert sorted(path.parent.iterdir()) == [link, path]
