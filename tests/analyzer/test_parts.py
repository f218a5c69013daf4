"""A trace that was saved again as part files, or by a writer with habits of its own."""

import datetime
import decimal
import json
import shutil
import struct
import uuid
import zipfile

import duckdb
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
import torch
from polars.testing import assert_frame_equal

import traintape
from harness import analyze, batches, first_line, fit, mlp, report


def record(path, first, end, spoilt_at=None):
    torch.manual_seed(first + end)
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    with traintape.record(model, optimizer, path, start_step=first, strict=True) as tape:
        for step, (images, labels) in enumerate(batches(end, first=first), first):
            fit(model, optimizer, [(images / (step != spoilt_at), labels)])
            tape.log(**{"val/top 1%": step})
    path.with_name(f"{path.name}.private").unlink()  # Only the table is saved again.
    return pq.read_table(path)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """A faulty run's rows, in a file that stands alone, and its report."""
    folder = tmp_path_factory.mktemp("whole")
    rows = record(folder / "recorded.parquet", 0, 16, spoilt_at=12)
    expected = report(shutil.copy(folder / "recorded.parquet", folder / "whole.parquet"))
    assert expected["findings"][0]["rule"] == "non-finite"
    return rows, folder / "whole.parquet", expected


def shuffled(rows):
    return rows.take(torch.randperm(len(rows), generator=torch.Generator().manual_seed(0)).numpy())


def in_parts(rows, folder, size=200):
    ds.write_dataset(rows, folder, format="parquet", max_rows_per_file=size, max_rows_per_group=size, use_threads=False)


def by(*columns, flavor="hive"):
    options = {"format": "parquet", "partitioning": columns, "partitioning_flavor": flavor}
    return lambda rows, folder: ds.write_dataset(rows, folder, **options)


def like_spark(rows, folder):
    folder.mkdir()
    for number, part in enumerate([rows[:300], rows[:0], rows[300:]]):
        pq.write_table(part, folder / f"part-0000{number}-c000.snappy.parquet")
        (folder / f".part-0000{number}-c000.snappy.parquet.crc").write_bytes(b"crc\0")
    (folder / "_SUCCESS").touch()
    pq.write_metadata(rows.schema, folder / "_metadata")
    in_parts(rows[:100], folder / "_temporary")


SAVES = {
    "in order": in_parts,
    "shuffled": lambda rows, folder: in_parts(shuffled(rows), folder),
    "like spark": like_spark,
    "by kind": by("kind"),
    "by name": by("name"),
    "by run, rank and step": by("run", "rank", "step"),
    "by phase and pass, which have nulls": by("phase", "pass"),
    "by bare values": by("kind", "phase", flavor=None),
    "pandas": lambda rows, folder: rows.to_pandas().to_parquet(folder, partition_cols=["kind", "step"]),
    "polars": lambda rows, folder: pl.from_arrow(rows).write_parquet(folder, partition_by="role"),
    "duckdb": lambda rows, folder: duckdb.sql(f"copy rows to '{folder}' (format parquet, partition_by (phase, name))"),
}


@pytest.mark.parametrize("save", SAVES)
def test_parts_give_the_same_report_in_a_folder_and_in_a_zip(save, whole, path):
    SAVES[save](whole[0], path)
    assert len(list(path.rglob("*.parquet"))) > 2
    assert report(path) == report(path.parent) == whole[2]
    assert report(shutil.make_archive(path.parent / "parts", "zip", path.parent, path.name)) == whole[2]


def test_every_command_reads_parts_and_leaves_their_folder_alone(whole, tmp_path):
    rows, file, expected = whole
    by("kind")(shuffled(rows), parts := tmp_path / "parts")
    before = set(parts.rglob("*"))
    assert report(*parts.glob("*/*")) == expected
    assert analyze("show", parts, "--steps", "..").stdout == analyze("show", file, "--steps", "..").stdout
    assert first_line("compare", file, parts, status=0) == "the runs agree exactly over steps 0 to 15"
    analyze("share", parts, "-o", tmp_path / "parts.zip", status=0)
    analyze("share", file, "-o", tmp_path / "whole.zip", status=0)
    assert report(tmp_path / "parts.zip") == report(tmp_path / "whole.zip")
    analyze("recover", parts, "-o", tmp_path / "one.parquet", status=0)
    assert_frame_equal(pl.read_parquet(tmp_path / "one.parquet"), pl.from_arrow(rows), check_row_order=False)
    analyze(parts, status=1)
    assert set(parts.rglob("*")) == before and (tmp_path / "parts.plots" / "loss.png").exists()


def test_parts_without_the_order_column_are_read_in_the_order_of_their_numbers(whole, path):
    pq.write_table(rows := whole[0].drop_columns("order"), path)
    in_parts(rows, parts := path.with_name("parts"), size=7)
    assert report(parts) == report(path)


def test_a_damaged_part_is_not_passed_over_in_silence(whole, path):
    in_parts(whole[0].filter(ds.field("step") < 12), path, size=20)
    (path / "part-9.parquet").write_bytes((path / "part-9.parquet").read_bytes()[:-50])
    assert "parts of the trace are damaged" in first_line(path)
    assert "part files of the original" in analyze("recover", path, "-o", path.with_name("one.parquet")).stdout


def test_a_copy_beside_the_parts_is_no_resumed_run(whole, path):
    in_parts(whole[0], path)
    shutil.copy(whole[1], path)
    found = report(path)
    assert "the same recording is in another file" in found["run"]["skipped"].pop() and found == whole[2]


PIECES = {
    "a rollback": [(0, 20, 15), (8, 14)],
    "no overlap": [(0, 10), (10, 20)],
    "three pieces": [(0, 12), (3, 16, 14), (9, 20)],
    "twice from one checkpoint": [(0, 12), (8, 16, 14), (8, 20)],
}


@pytest.mark.parametrize("pieces", PIECES)
def test_the_ranks_and_pieces_of_a_run_may_be_saved_together(pieces, tmp_path):
    (apart := tmp_path / "apart").mkdir()
    tables = [pl.from_arrow(record(tmp_path / "trace.parquet", *piece)) for piece in PIECES[pieces]]
    tables = [table.with_columns(rank=pl.lit(rank, pl.Int32)) for table in tables for rank in (0, 1)]
    for number, table in enumerate(tables):
        table.write_parquet(apart / f"{number}.parquet")

    def without_names(*paths):
        found = report(*paths)
        return found, len(found["run"].pop("skipped"))

    expected, rows = without_names(apart), pl.concat(tables).to_arrow()
    assert expected[0]["run"]["steps"] == PIECES[pieces][-1][1]
    for save in ("in order", "shuffled", "by kind"):
        SAVES[save](rows, folder := tmp_path / save)
        if (pieces, save) == ("twice from one checkpoint", "shuffled"):
            assert "the report may mix them" in report(folder)["run"]["skipped"][0]
        else:
            assert without_names(folder) == expected, save
    analyze("recover", tmp_path / "by kind", "-o", tmp_path / "one.parquet", status=0)
    assert without_names(tmp_path / "one.parquet") == expected


def with_footer(path, change):
    data = path.read_bytes()
    start = len(data) - 8 - struct.unpack("<I", data[-8:-4])[0]
    footer = change(data[start:-8])
    assert footer != data[start:-8]
    path.write_bytes(data[:start] + footer + struct.pack("<I", len(footer)) + b"PAR1")


def thrift_integer(number):
    number, encoded = number << 1, b""
    while number > 127:
        number, encoded = number >> 7, encoded + bytes([number & 127 | 128])
    return encoded + bytes([number])


def test_a_dictionary_offset_of_zero_means_no_dictionary(whole, path):
    pq.write_table(whole[0], path, use_dictionary=False)
    group = pq.read_metadata(path).row_group(0)

    def add_offsets(footer):
        for column in range(group.num_columns):
            data_offset = b"\x26" + thrift_integer(group.column(column).data_page_offset)
            footer = footer.replace(data_offset + b"\x3c", data_offset + b"\x26\x00\x1c")
        return footer

    with_footer(path, add_offsets)
    assert pq.read_metadata(path).row_group(0).column(2).dictionary_page_offset == 0
    assert pq.read_table(path)["name"] == whole[0]["name"] and report(path) == whole[2]


def test_an_unknown_logical_type_is_read_as_its_physical_type(whole, path):
    pq.write_table(whole[0].append_column("note", pa.repeat("hello", len(whole[0]))), path, store_schema=False)
    string, unknown = b"\x25\x00\x4c\x1c\x00\x00", b"\x6c\x0c" + thrift_integer(2555) + b"\x00\x00"
    with_footer(path, lambda footer: footer.replace(string, unknown))
    assert pq.read_table(path)["note"][0].as_py() == b"hello"
    assert report(path) == whole[2]
    analyze("recover", path, "-o", copy := path.with_name("copy.parquet"), status=0)
    assert set(pl.read_parquet(copy)["note"]) == {b"hello"}


def test_recover_keeps_the_users_columns_and_kinds(whole, path):
    rows = pl.from_arrow(whole[0])
    rows = pl.concat([rows, rows.tail(3).with_columns(kind=pl.lit("mine"), role=pl.lit("own"))]).with_columns(
        note=pl.col("name") + "!",
        flag=pl.col("step") > 3,
        small=pl.col("step").cast(pl.UInt8),
        day=datetime.date(2020, 1, 2),
        moment=pl.lit(datetime.datetime(2020, 1, 2, 3)).dt.replace_time_zone("Asia/Tokyo"),
        took=pl.duration(seconds="step"),
        price=pl.lit(decimal.Decimal("1.25")),
        both=pl.concat_list("step", "pass"),
        nested=pl.struct("step", "phase"),
        nothing=None,
        trial=pl.lit("a b"),
    )
    by("trial", "kind")(rows.to_arrow(), path)
    said = analyze("recover", path, "-o", copy := path.with_name("copy.parquet"), status=0).stdout
    assert "nothing that had been written" in said and f"{len(rows):,} rows" in said
    assert_frame_equal(pl.read_parquet(copy).sort("order", "kind"), rows.sort("order", "kind"))
    assert pq.read_table(copy).num_rows == len(rows) and report(copy) == whole[2]


def test_recover_keeps_types_that_polars_lacks(whole, path):
    rows = whole[0][:100]
    for name, value, dtype in (
        ("id", uuid.UUID(int=7).bytes, pa.uuid()),
        ("json", "{}", pa.json_()),
        ("half", 1.5, pa.float16()),
        ("long", decimal.Decimal("1.25"), pa.decimal256(50, 2)),
        ("second", datetime.datetime(2020, 1, 2), pa.timestamp("s")),
    ):
        rows = rows.append_column(pa.field(name, dtype, nullable=name != "half"), pa.array([value] * 100, dtype))
    pq.write_table(rows, path)
    analyze("recover", path, "-o", copy := path.with_name("copy.parquet"), status=0)
    original, copied = pq.read_table(path), pq.read_table(copy)
    assert copied.schema.types == original.schema.types and copied.to_pylist() == original.to_pylist()


def test_recover_names_a_column_that_it_could_not_keep(whole, path):
    path.mkdir()
    for number, (rows, value) in enumerate([(whole[0][:300], 1.5), (whole[0][300:], "text")]):
        pq.write_table(rows.append_column("mine", pa.repeat(value, len(rows))), path / f"part-{number}.parquet")
    said = analyze("recover", path, "-o", path.with_name("copy.parquet"), status=0).stdout
    assert "values of mine" in said and "nothing that had been written" not in said


def test_a_command_writes_over_its_own_output_and_nothing_else(whole, tmp_path):
    trace = shutil.copy(whole[1], tmp_path / "trace.parquet")
    record(tmp_path / "other.parquet", 0, 1)
    (tmp_path / "train.py").write_text("print()")
    (tmp_path / "new.key.json").write_text(json.dumps([1]))
    with zipfile.ZipFile(tmp_path / "data.zip", "w") as archive:
        archive.writestr("README.txt", "my data")
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    for arguments in (
        ["recover", trace, "-o", "other.parquet"],
        ["recover", trace, "-o", "train.py"],
        ["recover", ".", "-o", "trace.parquet"],
        ["share", trace, "-o", "data.zip"],
        ["share", trace, "-o", "new.zip", "--anonymize"],
        [trace, "--no-plots", "--html", "train.py"],
    ):
        assert "never overwritten" in analyze(*arguments, cwd=tmp_path, status=2).stderr
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before
    for _ in range(2):
        analyze("recover", trace, "-o", tmp_path / "copy.parquet", status=0)
        analyze("share", trace, "--anonymize", "-o", tmp_path / "report.zip", status=0)
