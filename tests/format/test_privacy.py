"""No sample can be read from what people post, or confirmed by it, and the rules keep their power."""

import io
import itertools
import json
import re
import shutil
import stat
import zipfile

import polars as pl
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, TensorDataset

import traintape
from harness import ROOT, Trace, alarms, analyze, batches, digits, fit, mlp, report

STATISTICS = ["l2", "mean", "std", "min", "max"]
VERSION_1 = ROOT / "tests" / "golden" / "leaky.parquet"


def record(path, model, data, loss=F.cross_entropy, held_out=(), rate=1e-2, **options):
    optimizer = torch.optim.Adam(model.parameters(), rate)
    with traintape.record(model, optimizer, path, strict=True, **options):
        for inputs, targets in data:
            optimizer.zero_grad()
            loss(model(inputs), targets).backward()
            optimizer.step()
        with torch.no_grad():
            for inputs, targets in held_out:
                loss(model(inputs), targets)
    return Trace(path)


def shared(path, *options):
    analyze("share", path, "-o", bundle := path.with_name("report.zip"), *options, status=0)
    return bundle


def rows_in(bundle):
    with zipfile.ZipFile(bundle) as archive:
        assert not [name for name in archive.namelist() if "private" in name]
        return pl.read_parquet(io.BytesIO(archive.read("trace.parquet")))


def texts_posted(path, folder):
    page = folder / "page.html"
    texts = [analyze(path, "--format=markdown", "--no-plots", "--html", page).stdout, page.read_text()]
    texts.append(analyze("share", path, "-o", folder / "report.zip", status=0).stdout)
    with zipfile.ZipFile(folder / "report.zip") as archive:
        return texts + [archive.read(name).decode() for name in ("report.md", "report.html")]


def alone(path):
    (path.parent / "posted").mkdir(exist_ok=True)
    return shutil.copy(path, path.parent / "posted")


def has_two_digits(rows, columns):
    return all(number is None or number == float(f"{number:.1e}") for row in rows[columns].rows() for number in row)


def gist(*arguments):
    return [(own["rule"], own["severity"], own["first_step"]) for own in report(*arguments)["findings"]]


def test_only_the_private_file_has_samples_and_two_runs_share_no_fingerprint(path):
    first, second = (record(path, mlp(), batches(4) * 2).of("batch") for _ in range(2))
    assert first["samples"].is_null().all() and first["fingerprint"].n_unique() == 8
    assert not set(first["fingerprint"]) & set(second["fingerprint"])
    assert not set(second["fingerprint"]) & set(rows_in(shared(path))["fingerprint"])
    assert sorted(file.name for file in path.parent.glob("*.parquet")) == ["trace.1.parquet", "trace.parquet"]
    assert [stat.S_IMODE(file.stat().st_mode) for file in path.parent.glob("*.private")] == [0o600] * 2


@pytest.mark.parametrize("size", [1, 3])
def test_short_rows_and_single_numbers_in_small_batches_have_no_statistics(size, path):
    x, y = 20 + 40 * torch.rand(30, 4), 1 + torch.rand(30, 1)
    model = nn.Sequential(nn.Flatten(), nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 1))
    loss = lambda prediction, target: F.mse_loss(prediction, target * 2)  # noqa: E731
    trace = record(path, model, DataLoader(TensorDataset(x, y), size), loss)
    for rows in (trace.rows, rows_in(shared(path))):
        forward = rows.filter(pl.col("kind").is_in(["batch", "operand", "input", "output"]))
        told = forward.filter(pl.any_horizontal(pl.col(*STATISTICS, "zero_count").is_not_null()))
        # With the loss, the prediction would give the target.
        assert set(told["numel"]) == {16 * size} and not has_two_digits(told, STATISTICS)
        assert rows.filter(kind="scalar", name="loss")["value"].to_list() == trace.values("loss")
    shown = analyze("show", path, "--step", "0", "--kind", "batch", "--format", "csv").stdout
    assert pl.read_csv(io.StringIO(shown))["max"].to_list() == pytest.approx(
        [float(own[:size].max()) for own in (x, y)]
    )


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(500, 8), nn.Linear(8, 500)

    def forward(self, ids):
        return self.head(self.embed(ids[:, 1:])).flatten(0, 1)


def test_one_text_at_a_time_has_two_digits_also_where_it_is_sliced_or_flattened(path):
    texts = torch.randint(1, 500, (6, 1, 200))
    trace = record(path, Reader(), [(ids, ids[0, :-1]) for ids in texts])
    raw = pl.concat(
        [trace.of("batch"), trace.of("input", ""), trace.of("input", "embed"), trace.of("operand", index=1)]
    )
    assert len(raw) == 30 and raw["mean"].null_count() == 0 and has_two_digits(raw, STATISTICS)
    assert has_two_digits(trace.of("signal", "target_entropy"), ["value"])
    assert not has_two_digits(trace.of("input", "head"), ["mean"])
    assert trace.values("targets", "batch") == [1] * 6, "a sample is an example, not a token"


def test_a_loop_over_a_large_batchs_samples_shows_none_of_them(path):
    class OneByOne(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = mlp()

        def forward(self, images):
            return torch.stack([self.net(image) for image in images])

    trace = record(path, OneByOne(), batches(2))
    assert has_two_digits(trace.of("input", "net.0"), STATISTICS) and not has_two_digits(trace.of("batch"), ["mean"])


def test_single_tokens_leave_no_cipher_and_a_stuck_one_is_still_found(path):
    ids = torch.tensor(list(b"one two one two one two" + b"!" * 40))[:, None]
    trace = record(path, nn.Sequential(nn.Embedding(128, 8), nn.Linear(8, 128)), itertools.pairwise(ids))
    fingerprints = trace.of("batch")["fingerprint"]
    assert fingerprints[:46].n_unique() == 46 and fingerprints[46:].n_unique() == 2
    assert ("duplicate-batch", "error", 24) in gist(alone(path))


def test_no_batchs_extreme_is_posted_and_no_single_numbers_is_recorded(path):
    x, y = 100 * torch.randn(64, 20), 20000 + 80000 * torch.rand(64, 1)
    trace = record(path, nn.Linear(20, 1), DataLoader(TensorDataset(x, y), 16), F.mse_loss)
    assert has_two_digits(pl.concat([trace.of("batch", "targets"), trace.of("operand", index=1)]), ["min", "max"])
    assert trace.of("batch", "inputs")["max"].max() == x.max()
    posted = rows_in(shared(path)).filter(pl.col("kind").is_in(["batch", "input", "output"]))
    assert has_two_digits(posted, ["min", "max"]) and not has_two_digits(posted, ["mean"])


def numbers_in(rows):
    return torch.tensor(rows.select(pl.concat_list(*STATISTICS, "value").explode()).to_series().drop_nulls().to_list())


def assert_absent(secrets, *tables):
    for rows in tables:
        assert not torch.isclose(numbers_in(rows)[:, None], secrets.flatten().float(), rtol=1e-6, atol=0).any()


def test_no_activation_names_a_token_by_its_embedding(path):
    torch.manual_seed(0)
    model, texts = Reader().requires_grad_(False), torch.randint(1, 500, (3, 16, 5))
    model.head.requires_grad_(True)
    trace = record(path, model, [(ids, ids[:, :-1].flatten()) for ids in texts])
    assert has_two_digits(trace.rows.filter(pl.col("kind").is_in(["batch", "input", "output"])), ["min", "max"])
    assert not has_two_digits(trace.of("output", "embed"), ["mean"])


class Table(nn.Module):
    """Joins a row's numbers with the embedding of its category."""

    def __init__(self):
        super().__init__()
        self.norm, self.embed, self.head = nn.BatchNorm1d(1), nn.Linear(1, 20), nn.Linear(22, 1)

    def forward(self, rows):
        return self.head(torch.cat([self.embed(self.norm(rows[:, :1].repeat(2, 1))[: len(rows)]), rows], 1))


def test_a_last_row_on_its_own_shows_neither_through_a_join_nor_a_norm_nor_a_loss_by_hand(path):
    torch.manual_seed(0)
    x, y = 100 + 900 * torch.rand(17, 2), 500 * torch.rand(17, 1)
    data = list(zip(x.split(16), y.split(16), strict=True))[::-1]
    trace = record(path, Table(), data, lambda prediction, target: ((prediction - target) ** 2).mean())
    posted = rows_in(shared(path))
    assert_absent(torch.cat([x[16], 0.1 * x[16]]), trace.rows, posted)
    assert_absent(x, posted)
    for rows in (trace.rows, posted):
        assert rows.filter(kind="output", name="head", step=0)["mean"].item() is None
        assert rows.filter(kind="buffer", name="norm.running_mean")["mean"].is_null().all()


def test_a_lone_value_among_zeros_or_ignored_targets_is_not_posted(path):
    x, y = torch.zeros(16, 4), torch.full((16,), -100)
    x[3, 1], y[5] = 73519.25, 2717
    trace = record(path, nn.Linear(4, 3000), [(x, y)])
    assert has_two_digits(pl.concat([trace.of("batch", "targets"), trace.of("operand", index=1)]), STATISTICS)
    record(path, nn.Linear(4, 3000), [(x, y.abs()), (x[3, 1].expand(16, 4), y.abs())])
    assert_absent(x[3, 1], rows_in(shared(path)).filter(pl.col("kind").is_in(["batch", "input"])))


def faulty(fault, path):
    torch.manual_seed(0)
    images, labels = (part[:640] for part in digits())
    data, held_out = DataLoader(TensorDataset(images[:480], labels[:480]), 32, shuffle=True), ()
    if fault == "eval-leak":
        held_out = DataLoader(TensorDataset(images[420:], labels[420:]), 32)
    epochs = (batch for _ in range(6) for batch in data)
    if fault == "label-conflict":
        sets = (TensorDataset(images[:480], labels[torch.randperm(480)]) for _ in range(6))
        epochs = (batch for own in sets for batch in DataLoader(own, 32, shuffle=True))
    elif fault == "unshuffled-data":
        epochs = DataLoader(TensorDataset(images[labels.argsort()], labels.sort()[0]), 32)
    elif fault == "class-imbalance":
        epochs = ((torch.rand(64, 64), (torch.rand(64) < 0.07).long()) for _ in range(200))
    elif fault == "input-scale":
        epochs = ((255 * images[at : at + 1, 20:28], labels[at : at + 1]) for at in range(100))
    record(path, nn.Sequential(nn.LazyLinear(32), nn.Tanh(), nn.Linear(32, 10)), epochs, held_out=held_out)


@pytest.mark.parametrize("fault", ["eval-leak", "label-conflict", "unshuffled-data", "class-imbalance", "input-scale"])
def test_a_bundle_keeps_what_the_private_file_shows(fault, path):
    faulty(fault, path)
    at_home = gist(path)
    assert alarms(path)[0]["rule"] == fault
    assert gist(shared(path, "--anonymize")) == at_home
    again = shutil.move(shared(path), path.with_name("first.zip"))
    assert gist(again) == gist(shared(again)) == at_home
    assert all(fault in text for text in texts_posted(path, path.parent))
    [reason] = [own["reason"] for own in report(alone(path))["not_checked"] if own["rule"] == fault]
    assert ".private file" in reason


@pytest.mark.parametrize("fault", ["eval-leak", "label-conflict"])
def test_the_reported_sample_is_found_at_home_and_never_posted(fault, path):
    faulty(fault, path)
    sample = alarms(path)[0]["evidence"]["sample"]
    assert sample in map(traintape.fingerprint, TensorDataset(*digits()))
    assert not [text for text in texts_posted(path, path.parent) if sample in text]
    assert bytes.fromhex(sample) not in path.read_bytes()


def test_the_private_file_follows_a_trace_that_is_renamed_saved_again_or_moved_aside(path):
    faulty("eval-leak", path)
    at_home, good = report(path)["findings"], path.rename(path.with_name("good.parquet"))
    faulty("label-conflict", path)
    pl.read_parquet(good).sample(fraction=1, shuffle=True, seed=0).write_parquet(resaved := path.with_name("again.pq"))
    pl.read_parquet(good).write_parquet(parts := path.parent / "elsewhere" / "parts", partition_by="kind", mkdir=True)
    shutil.copy(f"{path}.private", parts)
    assert report(good)["findings"] == report(parts)["findings"] == report(resaved)["findings"] == at_home
    record(path, mlp(), batches(2))
    assert alarms(path.with_name("trace.1.parquet"))[0]["rule"] == "label-conflict"
    assert "never share this file" in analyze(f"{path}.private", status=2).stderr


def test_a_private_file_that_is_cut_off_or_damaged_costs_only_its_own_rows(path):
    faulty("eval-leak", path)
    private = path.with_name("trace.parquet.private")
    whole = private.read_bytes()
    for spoilt in (whole[:-7], whole[:200] + bytes(50) + whole[250:], whole[:30], b""):
        private.write_bytes(spoilt)
        assert report(path)["run"]["steps"] == 90


@pytest.mark.parametrize(("pad", "side"), [(0, "right"), (7, "right"), (7, "left")])
def test_a_text_is_one_sample_however_it_is_padded(pad, side, path):
    torch.manual_seed(0)
    texts = [{"input_ids": torch.randint(8, 500, (length,)).tolist(), "label": 1} for length in range(20, 140)]

    def collate(items):
        rows = [torch.tensor(item["input_ids"][:: -1 if side == "left" else 1]) for item in items]
        ids = pad_sequence(rows, batch_first=True, padding_value=pad)
        ids, labels = ids.flip(1) if side == "left" else ids, torch.stack([row[0] % 2 for row in rows])
        return {"input_ids": ids, "labels": labels} | (
            {"attention_mask": (ids != pad).long()} if side == "left" else {}
        )

    model = nn.EmbeddingBag(500, 2)
    optimizer = torch.optim.Adam(model.parameters())
    with traintape.record(model, optimizer, path, strict=True):
        loader = DataLoader(texts[:80], 16, shuffle=True, collate_fn=collate)
        fit(model, optimizer, ((batch["input_ids"], batch["labels"]) for _ in range(2) for batch in loader))
        with torch.no_grad():
            for batch in DataLoader(texts[60:], 12, collate_fn=collate):
                F.cross_entropy(model(batch["input_ids"]), batch["labels"])
    [leak] = report(path, "--only=eval-leak")["findings"]
    assert (leak["severity"], leak["evidence"]["share"]) == ("warning", 20 / 60)
    assert leak["evidence"]["sample"] in map(traintape.fingerprint, texts[60:80])


def test_a_resumed_run_keeps_its_key(path):
    first, second = (record(path, mlp(), batches(2), start_step=step).of("batch") for step in (0, 2))
    assert first["fingerprint"].equals(second["fingerprint"])


def test_ranks_without_a_process_group_find_the_key_in_each_others_files(path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    fingerprints = []
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        model = mlp()
        with traintape.record(model, None, path, run_id="job") as tape:
            model(batches(1)[0][0])
        fingerprints.append(Trace(tape.path).row("batch")["fingerprint"])
    assert fingerprints[0] == fingerprints[1]


@pytest.mark.parametrize("size", [2, 16])
@pytest.mark.parametrize(
    ("change", "cause"), [(None, None), ("data", "data"), ("order", "data"), ("loss", "computation")]
)
def test_compare_tells_data_from_computation_with_private_files_and_without(change, cause, size, tmp_path):
    paths = []
    for name, own in (("good", None), ("bad", change)):
        torch.manual_seed(0)
        data = batches(6, size)
        data[3] = {"data": data[5], "order": (data[3][0].flip(0), data[3][1])}.get(own, data[3])
        loss = nn.CrossEntropyLoss(label_smoothing=0.1 * (own == "loss"))
        paths.append(record(tmp_path / f"{name}.parquet", mlp(), data, loss).path)
    for good, bad in (paths, map(alone, paths), (paths[0], shared(paths[1]))):
        first = json.loads(analyze("compare", good, bad, "--format=json", "--no-plots").stdout)["first_difference"]
        if change == "order" and bad != paths[1]:
            assert "to rule out the data" in first["message"]
        else:
            assert (first and first["cause"]) == cause


def test_share_makes_a_trace_of_version_1_safe_and_keeps_its_findings(path):
    shutil.copy(VERSION_1, path)
    original, found = pl.read_parquet(path), alarms(path)
    assert {own["rule"] for own in found} >= {"eval-leak", "label-conflict"}
    assert found[0]["evidence"]["sample"] in map(traintape.fingerprint, digits()[0])
    posted = rows_in(bundle := shared(path))
    assert gist(bundle) == gist(path) and posted["samples"].is_null().all()
    batch = posted.filter(kind="batch")
    assert not set(batch["fingerprint"]) & set(original["fingerprint"])
    assert batch.filter(name="targets")["mean"].is_null().all() and has_two_digits(batch, STATISTICS)
    assert json.loads(posted.filter(kind="run", name="start")["detail"][0])["format"] == 2
    samples = {own["evidence"]["sample"] for own in found if "sample" in own["evidence"]}
    assert not [text for text in texts_posted(path, path.parent) if samples & set(re.findall("[0-9a-f]{16}", text))]
