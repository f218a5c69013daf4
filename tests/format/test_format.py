"""The format's promises: its specification, its golden traces, its future, and the report's JSON."""

import json
import re

import polars as pl
import pyarrow.parquet as pq
import pytest

import foreign_recorder
import traintape
from harness import ROOT, Trace, alarms, analyze, digits, report

# Each format's are written once; those of version 1 lie at the top. Every later release must read these very bytes.
GOLDEN = ROOT / "tests" / "golden"
WHOLE = GOLDEN / "whole.parquet"
SPECIFICATION = (ROOT / "docs" / "format.md").read_text()


@pytest.mark.parametrize("fault", [None, "duplicate-batch", "stale-gradient", "non-finite"])
def test_a_trace_that_pyarrow_alone_wrote_is_analyzed(fault, path):
    foreign_recorder.train(path, *(tensor.numpy() for tensor in digits()), fault)
    found = report(path)
    assert [finding["rule"] for finding in alarms(path)][:1] == [fault] * bool(fault)
    assert (found["run"]["steps"], found["run"]["complete"], found["run"]["skipped"]) == (100, True, [])
    assert not [rule for rule in found["not_checked"] if "lacks" in rule["reason"]]
    if fault == "duplicate-batch":
        samples = Trace(path).row("batch", "inputs", step=0)["samples"]
        assert samples[:8].hex() == traintape.fingerprint(digits()[0][0])


def test_the_specification_has_every_column_with_its_type_and_every_word():
    spelled = {"string": "string", "int32": "int32", "int64": "int64", "float64": "double", "binary": "binary"}
    table = re.findall(rf"^\| (`.+`) \| ({'|'.join(spelled)}) \|", SPECIFICATION, re.MULTILINE)
    specified = {name: spelled[dtype] for names, dtype in table for name in re.findall(r"`(\w+)`", names)}
    assert specified == {field.name: str(field.type) for field in pq.read_schema(WHOLE)}
    vocabulary = (ROOT / "schemas" / "src" / "vocabulary.rs").read_text()
    variants = [re.sub(r"\B(?=[A-Z])", "_", word).lower() for word in re.findall(r"^    (\w+),$", vocabulary, re.M)]
    names = re.findall(r'"(\w+)"', vocabulary[vocabulary.index("pub mod name") :])
    assert len(variants) > 30 and [word for word in variants + names if f"`{word}`" not in SPECIFICATION] == []


def holds(found, pinned):
    """Later releases may add keys, and nothing else."""
    if isinstance(pinned, dict):
        return isinstance(found, dict) and all(key in found and holds(found[key], pinned[key]) for key in pinned)
    if isinstance(pinned, list):
        return isinstance(found, list) and len(found) == len(pinned) and all(map(holds, found, pinned))
    if pinned == "<text>":  # Words for people may improve.
        return isinstance(found, str) and found != ""
    return found == (pytest.approx(pinned, rel=1e-9) if isinstance(pinned, float) else pinned)


@pytest.mark.parametrize(
    "name",
    [
        "whole.parquet",
        "killed.parquet",
        "leaky.parquet",
        "bundle.zip",
        "2/whole.parquet",
        "2/killed.parquet",
        "2/bundle.zip",
    ],
)
def test_a_golden_trace_gives_its_pinned_report(name):
    found, pinned = report(GOLDEN / name), json.loads((GOLDEN / name).with_suffix(".json").read_text())
    known = {rule["rule"] for rule in pinned["not_checked"]}
    found["not_checked"] = [rule for rule in found["not_checked"] if rule["rule"] in known]
    assert holds(found, pinned), json.dumps(found, indent=2)


def test_the_golden_traces_open_with_the_rows_that_other_readers_find(tmp_path):
    killed, frames, at = (GOLDEN / "killed.parquet").read_bytes(), [], len(b"TTJOURN1")
    while (end := at + 16 + int.from_bytes(killed[at : at + 4], "little")) <= len(killed):
        frames.append(pl.read_parquet(killed[at + 16 : end]))
        at = end
    assert len(frames) > 1 and at < len(killed), "it should have several frames, and one that is cut off"
    for name, rows in (("whole", pl.read_parquet(WHOLE)), ("killed", pl.concat(frames))):
        analyze("recover", GOLDEN / f"{name}.parquet", "-o", tmp_path / f"{name}.parquet", status=0)
        recovered = pl.read_parquet(tmp_path / f"{name}.parquet", columns=rows.columns)
        assert recovered.head(len(rows)).equals(rows)


def test_what_a_later_recorder_adds_is_ignored(path):
    rows = pl.read_parquet(WHOLE)
    later = rows.with_columns(kind=pl.lit("hessian"), step=pl.col("step") + 1000, nan_count=pl.lit(1, pl.Int64))
    signals = rows.filter(kind="signal").with_columns(name=pl.lit("temperature"))
    notices = rows.filter(kind="run").with_columns(name=pl.lit("paused"))
    rows = rows.with_columns(pl.col("detail").str.replace(r'^\{"', '{"added": [1], "'))
    pl.concat([rows, later, signals, notices]).with_columns(kurtosis=3.0).write_parquet(path)
    assert report(path) == report(WHOLE)


@pytest.mark.parametrize("command", [[], ["show"]])
def test_a_newer_version_asks_for_an_upgrade(command, path):
    is_start = (pl.col("kind") == "run") & (pl.col("name") == "start")
    start = pl.lit('{"format": 3, "versions": "of another shape"}')
    pl.read_parquet(WHOLE).with_columns(detail=pl.when(is_start).then(start).otherwise("detail")).write_parquet(path)
    journal = path.with_name("journal.parquet")
    journal.write_bytes(b"TTJOURN3" + bytes(100))
    for trace in (path, journal):
        [line] = analyze(*command, trace, status=2).stderr.splitlines()
        assert line.endswith("its format is version 3, and this analyzer reads version 2; upgrade traintape")
