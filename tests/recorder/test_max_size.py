"""`max_size` holds for all of a rank's files at all times, and what matters most goes last."""

import contextlib
import math
import os
import shutil
import threading

import polars as pl
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

import traintape
from harness import Trace, alarms, analyze, digits, fit, mlp, report
from traintape._runtime.open_tapes import flush_all


@contextlib.contextmanager
def at_most(size, folder):
    seen, is_over = [], threading.Event()

    def watch():
        while not is_over.wait(0.002):
            with contextlib.suppress(FileNotFoundError):
                seen.append(sum({entry.inode(): entry.stat().st_size for entry in os.scandir(folder)}.values()))

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield
    finally:
        is_over.set()
        watcher.join()
    seen.append(sum(entry.stat().st_size for entry in os.scandir(folder)))
    assert size / 4 < max(seen) <= size


def thinned_from(trace):
    notices = trace.of("run").filter(pl.col("name").str.starts_with("thinned"))
    return dict(notices.group_by("name").agg(pl.min("step")).iter_rows())


def test_samples_give_way_first(path):
    model = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with at_most(600_000, path.parent), traintape.record(model, optimizer, path, max_size="600kB", strict=True):
        for x in torch.randn(100, 2000, 2):
            optimizer.zero_grad()
            nn.functional.mse_loss(model(x), x[:, :1]).backward()
            optimizer.step()
    trace = Trace(path)
    assert thinned_from(trace).keys() == {"thinned_samples"}
    assert len(trace.of("batch", "inputs")) == len(trace.of("grad", "weight")) == 100


def test_scalars_go_last_and_keep_their_extremes(path):
    torch.manual_seed(0)
    (images, labels), model, steps = digits(), mlp(), 3000
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.05), []
    marks = {1777: 0.9, 2222: -0.9, 2555: math.inf}
    with at_most(200_000, path.parent), traintape.record(model, optimizer, path, max_size="200kB", strict=True) as tape:
        for step in range(steps):
            chosen = torch.randint(len(images), (32,))
            losses += fit(model, optimizer, [(images[chosen], labels[chosen])])
            tape.log(wave=marks.get(step, 0.8 * math.sin(step)))
    trace = Trace(path)
    since = thinned_from(trace)
    assert since["thinned_samples"] <= since["thinned"] <= since["thinned_batches"] <= since["thinned_scalars"] < 1777
    kept = trace.of("scalar", "loss")
    assert set(range(since["thinned_scalars"])) | {steps - 1} <= set(kept["step"]) and len(kept) < steps / 2
    assert (kept["value"].min(), kept["value"].max()) == (min(losses), max(losses))
    assert marks.items() <= set(trace.of("scalar", "wave")["step", "value"].iter_rows())
    assert (alarms(path), report(path)["run"]["steps"]) == ([], steps)
    text = analyze(path, "--no-plots").stdout
    assert "no rows" not in text.splitlines()[0] and f"scalars (from step {since['thinned_scalars']})" in text


@pytest.mark.parametrize("excess", ["names", "evaluation", "layers"])
def test_the_least_size_holds_whatever_is_recorded(excess, path):
    model = mlp(*(nn.Linear(32, 32) for _ in range(600 if excess == "layers" else 1)))
    optimizer, (images, labels) = torch.optim.SGD(model.parameters(), 0.05), digits()
    with at_most(100_000, path.parent), traintape.record(model, optimizer, path, max_size="100kB", strict=True) as tape:
        for _ in range(3):
            fit(model, optimizer, [(images[:16], labels[:16])])
            if excess == "names":
                tape.log(**{os.urandom(12).hex(): 1.0 for _ in range(4000)})
        with torch.no_grad():
            for x in torch.randn(2000 if excess == "evaluation" else 1, 16, 64):
                nn.functional.cross_entropy(model(x), labels[:16])
    assert report(path)["run"]["complete"] and Trace(path).values("loss")


def test_a_thinned_run_keeps_its_leak_and_after_a_kill_its_spike_and_its_length(path, tmp_path_factory):
    torch.manual_seed(0)
    x, model = torch.randn(4200, 16), nn.Linear(16, 4)
    data, optimizer = TensorDataset(x, x[:, :4].argmax(1)), torch.optim.Adam(model.parameters(), 0.01)
    killed = tmp_path_factory.mktemp("killed")
    with traintape.record(model, optimizer, path, max_size="300kB", strict=True) as tape:
        for epoch in range(24):
            fit(model, optimizer, DataLoader(Subset(data, range(4000)), 32, shuffle=True))
            tape.log(reward=1000 if epoch == 15 else epoch % 2)
            with torch.no_grad():
                for inputs, targets in DataLoader(Subset(data, range(3900, 4200)), 100) if epoch == 0 else ():
                    nn.functional.cross_entropy(model(inputs), targets)
        flush_all()
        shutil.copy(path, killed)
    [leak] = alarms(path)
    assert leak["rule"] == "eval-leak" and "there may be more" in leak["message"]
    recovered = analyze("recover", killed / path.name, "-o", killed / "whole.parquet", status=0).stdout
    assert 1000 in Trace(killed / "whole.parquet").values("reward") and "every row of" not in recovered
    # How far the scalars are thinned depends on the machine's speed, since each second's rows are compressed apart.
    every = Trace(killed / "whole.parquet").details("run", "thinned_scalars")[-1]["every"]
    assert report(killed / path.name)["run"]["steps"] > max(2000, 3000 - 2 * every)
