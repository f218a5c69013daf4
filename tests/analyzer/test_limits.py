"""Files that are damaged, oversized or odd, under a cap on memory and processor time."""

import io
import json
import os
import random
import resource
import signal
import struct
import subprocess
import zipfile

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch import nn

import traintape
from harness import ANALYZE, ROOT, analyze, batches, fit, mlp, report

HEALTHY, VANISHING = (ROOT / "samples" / "traces" / f"{name}.parquet" for name in ("healthy", "vanishing-gradient"))


def capped(*arguments, memory=2 << 30, seconds=60):
    """The report, or the one line of a refusal."""

    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (memory, memory))
        resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds))

    done = analyze(*arguments, "--format=json", "--no-plots", preexec_fn=cap)
    if done.returncode == 2:
        [line] = done.stderr.splitlines()
        assert done.stdout == "" and "internal error" not in line and "crashed" not in line, line
        return line
    assert done.returncode in (0, 1) and done.stderr == "", done
    found = json.loads(done.stdout)
    assert not [rule for rule in found["not_checked"] if "failed" in rule["reason"]]
    return found


def first_steps(count, **options):
    buffer = io.BytesIO()
    pq.write_table(pq.read_table(HEALTHY, filters=[("step", "<", count)]), buffer, **options)
    return buffer.getvalue()


def flipped(data, at, bit=0):
    return data[:at] + bytes([data[at] ^ 1 << bit]) + data[at + 1 :]


@pytest.mark.parametrize("options", [{"compression": "none"}, {"data_page_version": "2.0", "use_dictionary": False}])
def test_flips_in_a_file_without_checksums_give_a_report_or_a_refusal(options, path):
    data, chance, outcomes = first_steps(3, row_group_size=150, store_schema=False, **options), random.Random(0), set()
    for at in chance.sample(range(len(data)), 60):
        path.write_bytes(flipped(data, at, chance.randrange(8)))
        found = capped(path)
        outcomes.add("refused" if isinstance(found, str) else "skipped" if found["run"]["skipped"] else "read")
    assert outcomes == {"refused", "skipped", "read"}


@pytest.mark.parametrize(
    ("fault", "said"), [(signal.SIGSEGV, "crashed"), (signal.SIGBUS, "crashed"), (signal.SIGXCPU, "processor time")]
)
def test_a_fault_that_gets_past_the_checks_ends_in_one_line(fault, said):
    command = [ANALYZE, "show", HEALTHY, "--steps=..", "--format=csv"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        process.stdout.readline()  # It now waits for room in the pipe.
        process.send_signal(fault)
        assert process.wait(60) == 2
        [line] = process.stderr.readlines()
    assert said in line


def test_a_page_that_fails_its_checksum_costs_its_row_group(path):
    data = first_steps(20, row_group_size=500, compression="none", write_page_checksum=True)
    metadata = pq.read_metadata(io.BytesIO(data))
    for name in ("l2", "nan_count", "value"):
        chunk = metadata.row_group(1).column(metadata.schema.names.index(name))
        path.write_bytes(flipped(data, chunk.dictionary_page_offset + chunk.total_compressed_size - 1))
        found = capped(path)
        assert found["run"]["skipped"] == [f"500 of the {metadata.num_rows:,} rows of trace.parquet, which are damaged"]
        assert (found["run"]["steps"], found["findings"]) == (20, [])


def test_an_entry_that_fails_the_checksum_of_its_zip_is_not_read(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("trace.parquet", first_steps(3, compression="none"))
    path.write_bytes(flipped(path.read_bytes(), 9000))
    assert "fails the zip's checksum" in capped(path)


def table(rows=1, **columns):
    columns = {"step": 0, "kind": "scalar", "name": "loss", "value": 1.0, **columns}
    return pa.table(
        {name: value if isinstance(value, pa.Array) else pa.repeat(value, rows) for name, value in columns.items()}
    )


def parquet(rows, **options):
    return lambda path: pq.write_table(rows(), path, **options)


def repeated(value, rows):
    return pa.DictionaryArray.from_arrays(pa.repeat(pa.scalar(0, pa.int8()), rows), [value])


def numbered(count):
    return pa.array(range(count)).cast(pa.string())


def many_rows(groups):
    def write(path):
        rows = table(1 << 20, kind=repeated("scalar", 1 << 20), name=repeated("loss", 1 << 20))
        with pq.ParquetWriter(path, rows.schema, compression="zstd", max_rows_per_page=1 << 20) as writer:
            writer.write_table(pa.concat_tables([rows] * 17), row_group_size=(17 << 20) // groups)

    return write


def long_footer(path):
    with path.open("wb") as file:
        file.write(b"PAR1")
        file.seek(70 << 20)
        file.write(struct.pack("<I", 65 << 20) + b"PAR1")


def many_entries(path):
    with zipfile.ZipFile(path, "w") as archive:
        for number in range(20_001):
            archive.writestr(f"{number}.parquet", b"")


def zip_bomb(path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("trace.parquet", bytes(1000))
        archive.filelist[0].file_size = 1 << 40


BEYOND = {
    "67,108,864 bytes in a Parquet footer": long_footer,
    "1,024 columns": parquet(lambda: table(**{f"extra{number}": 0 for number in range(1024)})),
    "16,777,216 rows in a row group": many_rows(groups=1),
    "rows for a file of its size": many_rows(groups=17),
    "4,096 bytes in a name": parquet(lambda: table(name="x" * 4097)),
    "16,777,216 bytes in a row's detail": parquet(lambda: table(detail=" " * (17 << 20))),
    "500,000 distinct names": parquet(lambda: table(500_001, kind="buffer", name=numbered(500_001))),
    "10,000 optimizers": parquet(lambda: table(10_001, kind="step", name=numbered(10_001))),
    "65,536 ranks": parquet(lambda: table(65_537, rank=pa.array(range(65_537)))),
    "decoded bytes for a file of its size": parquet(
        lambda: table(10_000, kind="batch", samples=repeated(bytes(1 << 20), 10_000)),
        dictionary_pagesize_limit=2 << 20,
        compression="zstd",
        write_statistics=False,
    ),
    "20,000 entries in a zip": many_entries,
    "unpacked bytes for a zip of its size": zip_bomb,
}


@pytest.mark.parametrize("limit", BEYOND)
def test_a_file_beyond_a_limit_is_refused_by_its_name(limit, path):
    BEYOND[limit](path)
    assert limit in capped(path)


@pytest.mark.parametrize("step", [-1, 2**53 + 1, 1e300, pa.scalar(2**64 - 1, pa.uint64())])
def test_a_step_beyond_the_limit_is_refused(step, path):
    pq.write_table(table(step=step), path)
    assert "9,007,199,254,740,992 for a step number" in capped(path)


def test_the_largest_steps_cost_nothing(path):
    pl.read_parquet(VANISHING).with_columns(pl.col("step") * 2**45).write_parquet(path)
    assert capped(path)["findings"][0]["rule"] == "vanishing-gradient"
    assert analyze(path, status=1).stderr == ""


def test_a_list_in_the_footer_is_not_taken_at_its_word(path):
    footer = b"\x29\xfc\xff\xff\xff\xff\x07\x00"
    path.write_bytes(b"PAR1" + footer + struct.pack("<I", len(footer)) + b"PAR1")
    assert "its footer is malformed" in capped(path)


def test_running_out_of_memory_is_a_refusal(path):
    pq.write_table(table(1000, kind="batch", samples=repeated(bytes(1 << 19), 1000)), path, write_statistics=False)
    assert "needs more memory" in capped(path, memory=256 << 20)


def test_running_out_of_time_is_a_refusal(path):
    detail = json.dumps({"shape": [0] * 300_000})
    pq.write_table(table(2000, kind="module", detail=repeated(detail, 2000)), path, write_statistics=False)
    assert "needs more processor time" in capped(path, seconds=2)


def test_a_pipe_is_not_waited_for(path):
    os.mkfifo(path)
    assert "give the trace as a file" in capped(path)


@pytest.mark.parametrize("seed", range(6))
def test_absurd_values_break_no_rule_and_no_plot(seed, path):
    rows, chance = pl.read_parquet(HEALTHY).filter(pl.col("step") < 60), random.Random(seed)
    floats, integers = [0.0, -1.0, 1e308, -1e308, 5e-324, float("nan"), float("inf"), None], [0, -1, 2**31 - 1, None]

    def spoilt(column):
        absurd = floats if column.dtype.is_float() else integers + [2**63 - 1] * (column.dtype == pl.Int64)
        absurd = absurd if column.dtype.is_numeric() else [None, *column.sample(20, seed=seed)]
        places = chance.sample(range(len(column)), len(column) // chance.choice([1, 3, 100, len(column)]))
        return column.scatter(places, pl.Series(chance.choices(absurd, k=len(places)), dtype=column.dtype))

    names = [name for name in rows.columns if name not in ("run", "rank", "step", "kind", "name")]
    rows.with_columns(spoilt(rows[name]) for name in chance.sample(names, 8)).write_parquet(path)
    assert capped(path)["run"]["steps"] == 60
    assert analyze(path).stderr == ""


def training(count, spoil=lambda weight: None):
    def train(record):
        model = mlp()
        optimizer = torch.optim.Adam(model.parameters())
        for weight in model.parameters():
            spoil(weight.data)
        with record(model, optimizer):
            fit(model, optimizer, batches(count))

    return train


def without_loss(make_model):
    def train(record):
        model = make_model()
        with record(model, None) as tape:
            for images, _ in batches(5):
                model(images)
                tape.step()

    return train


@pytest.mark.parametrize(
    ("train", "steps", "raised", "unchecked"),
    [
        (training(0), 0, [], "non-finite"),
        (training(1), 1, [], "flat-loss"),
        (training(40, lambda weight: weight.fill_(torch.nan)), 40, ["non-finite"], "overfitting"),
        (without_loss(mlp), 5, [], "flat-loss"),
        (without_loss(nn.ReLU), 5, [], "missing-gradient"),
    ],
    ids=["no step", "one step", "nothing but NaN", "no loss", "no parameters"],
)
def test_an_odd_run_gets_its_report_and_plots(train, steps, raised, unchecked, path):
    torch.manual_seed(0)
    train(lambda model, optimizer: traintape.record(model, optimizer, path, strict=True))
    found = capped(path)
    assert found["run"]["steps"] == steps and found["run"]["skipped"] == []
    assert [finding["rule"] for finding in found["findings"] if finding["severity"] != "note"] == raised
    assert unchecked in [rule["rule"] for rule in found["not_checked"]]
    assert analyze(path, status=len(raised)).stderr == ""


def test_batches_of_nothing_but_nan_are_not_taken_for_one_sample(path):
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    with traintape.record(model, optimizer, path, strict=True):
        fit(model, optimizer, [(images * torch.nan, labels) for images, labels in batches(5, size=64)])
    assert [finding["rule"] for finding in capped(path)["findings"]] == ["non-finite"]


def test_ten_thousand_layers(path):
    torch.manual_seed(0)
    layers = [nn.Linear(4, 4, bias=False) for _ in range(10_000)]
    for layer in layers:
        layer.weight.data = torch.eye(4)
    model = nn.Sequential(*layers)
    layers[4999].register_forward_hook(lambda module, inputs, output: output.detach())
    optimizer = torch.optim.SGD(model.parameters(), 1e-6)
    with traintape.record(model, optimizer, path, strict=True):
        fit(model, optimizer, [(torch.randn(8, 4), torch.arange(8) % 4) for _ in range(2)])
    found = capped(path)
    assert found["findings"][0]["message"].startswith("5,000 of 10,000 trainable parameters")
    assert analyze(path, status=1).stderr == ""


def test_rank_files_of_unequal_length(tmp_path):
    rows = pl.read_parquet(VANISHING)
    rows.write_parquet(tmp_path / "trace.rank0.parquet")
    for rank, length in ((1, 40), (2, 1)):
        short = rows.filter(pl.col("step") < length).with_columns(rank=rank, fingerprint=None)
        short.write_parquet(tmp_path / f"trace.rank{rank}.parquet")
    found, alone = capped(tmp_path), report(VANISHING)
    assert (found["run"]["ranks"], found["run"]["steps"]) == ([0, 1, 2], alone["run"]["steps"])
    assert (found["findings"][0]["rule"], found["run"]["complete"]) == ("vanishing-gradient", False)


def test_files_of_different_runs_are_told_apart(path):
    line = capped(HEALTHY, VANISHING)
    assert f"{VANISHING}: it belongs to a different run than {HEALTHY}" in line
    pl.concat([pl.read_parquet(HEALTHY), pl.read_parquet(VANISHING)]).write_parquet(path)
    assert all(report(trace)["run"]["id"] in capped(path) for trace in (HEALTHY, VANISHING))
