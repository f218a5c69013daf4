"""Runs in several threads of one process."""

import queue
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import polars as pl
import pytest
import torch
from polars.testing import assert_frame_equal
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import traintape
from harness import PROGRAMS, Trace, batches, bits, digits, fit, launch_and_compare, mlp


@pytest.fixture(autouse=True)
def frequent_switches():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


def prefetched(loader):
    ready = queue.Queue(2)

    def fetch():
        for batch in loader:
            ready.put([part.clone() for part in batch])
        ready.put(None)

    threading.Thread(target=fetch).start()
    return iter(ready.get, None)


class Run:
    """Its number decides its data, its length and its habits. All runs share a frozen layer and a criterion."""

    def __init__(self, number, shared):
        torch.manual_seed(number)
        self.number, (frozen, self.criterion) = number, shared
        self.model = nn.Sequential(frozen, mlp())
        self.optimizer = torch.optim.Adam(self.model[1].parameters(), lr=0.01 / (1 + number))
        samples = TensorDataset(*(part[100 * number :][: 32 + 16 * number] for part in digits()))
        self.loader = DataLoader(samples, 8)

    def record(self, folder):
        folder.mkdir(exist_ok=True)
        return traintape.record(self.model, self.optimizer, folder / f"{self.number}.parquet", strict=True)

    def train(self):
        for _ in range(3):
            for images, labels in prefetched(self.loader) if self.number % 2 else self.loader:
                self.optimizer.zero_grad()
                self.criterion(self.model(images), labels).backward()
                nn.utils.clip_grad_norm_(self.model.parameters(), 1 + self.number)
                self.optimizer.step()
                traintape.log(number=self.number)
            with torch.no_grad():
                F.cross_entropy(self.model.eval()(images), labels)
            self.model.train()

    def record_and_train(self, folder):
        with self.record(folder):
            self.train()


def runs(count):
    torch.manual_seed(0)
    shared = nn.Linear(64, 64).requires_grad_(False), nn.CrossEntropyLoss()
    return [Run(number, shared) for number in range(count)]


def own_rows(path):
    """Less what belongs to the process or the clock, and the shared layer's mode, which any thread sets."""
    is_own = ~pl.col("name").is_in(["memory", "generator"]) & ~pl.col("kind").is_in(["run", "module"])
    values = pl.when(~pl.col("kind").is_in(["pass", "step"])).then("value")
    return Trace(path).rows.filter(is_own).with_columns(values).drop("run", "order", "fingerprint", "samples")


def assert_each_as_if_alone(folder, count, recorded):
    for run in runs(count):
        if run.number in recorded:
            run.record_and_train(folder / "alone")
            name = f"{run.number}.parquet"
            assert_frame_equal(own_rows(folder / name), own_rows(folder / "alone" / name))
            assert set(Trace(folder / name).values("number")) == {run.number}


def test_each_threads_trace_holds_its_own_run_as_if_it_had_been_alone(tmp_path):
    def work(run):
        run.train() if run.number == 2 else run.record_and_train(tmp_path)

    list(ThreadPoolExecutor(3).map(work, runs(6)))
    assert_each_as_if_alone(tmp_path, 6, recorded=(0, 1, 3, 4, 5))


def test_recordings_that_one_thread_starts_follow_their_models_to_other_threads(tmp_path):
    first, _, second = runs(3)
    with first.record(tmp_path), second.record(tmp_path):
        list(ThreadPoolExecutor(2).map(Run.train, (first, second)))
    assert_each_as_if_alone(tmp_path, 3, recorded=(0, 2))


def test_recordings_may_begin_and_end_at_any_moment_of_another_threads_training(tmp_path):
    [busy], [bare], idle = runs(1), runs(1), mlp()
    with ThreadPoolExecutor(1) as pool:
        training = pool.submit(lambda: [busy.train() for _ in range(10)])
        while not training.done():
            with traintape.record(idle, None, tmp_path / "idle.parquet", strict=True) as tape:
                pass
            assert Trace(tape.path).of("pass").is_empty()
            tape.path.unlink()
    assert training.result() == [bare.train() for _ in range(10)]
    assert bits(busy.model) == bits(bare.model)


def test_start_and_stop_leave_other_threads_recordings_alone(tmp_path):
    both = threading.Barrier(2)

    def work(steps):
        model = mlp()
        optimizer = torch.optim.Adam(model.parameters())
        tape = traintape.start(model, optimizer, tmp_path / f"{steps}.parquet", strict=True)
        both.wait()
        fit(model, optimizer, batches(steps))
        traintape.stop()
        return Trace(tape.path).steps

    assert list(ThreadPoolExecutor(2).map(work, (2, 20))) == [2, 20]


def test_a_thread_that_only_uses_the_weights_is_recorded(path):
    model = nn.Linear(64, 10)
    optimizer = torch.optim.Adam(model.parameters())
    with traintape.record(model, optimizer, path, strict=True), ThreadPoolExecutor(1) as pool:
        pool.submit(fit, lambda images: F.linear(images, model.weight), optimizer, batches(3)).result()
    assert len(Trace(path).values("loss")) == 3


def test_threads_that_train_one_model_have_its_gradients_read_only_at_their_steps(path):
    model, turn, both = mlp(), threading.Lock(), threading.Barrier(2)
    # A fused step is no change in autograd's eyes, so it may fall into the other thread's pass.
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, fused=True)

    def work(_):
        for images, labels in batches(40):
            weights = list(model.parameters())
            gradients = torch.autograd.grad(F.cross_entropy(model(images), labels), weights)
            both.wait(60)
            with turn:
                for weight, gradient in zip(weights, gradients, strict=True):
                    weight.grad = gradient
                optimizer.step()
                optimizer.zero_grad()

    with traintape.record(model, optimizer, path, strict=True):
        list(ThreadPoolExecutor(2).map(work, range(2)))
    trace = Trace(path)
    assert (trace.unseen, len(trace.of("grad", "0.weight"))) == ({"generator", "threads"}, 80)
    assert len(trace.of("signal", "grad_after")) <= 1


def test_a_step_on_a_devices_backward_thread_is_not_another_trainers(path):
    def step_on_another_thread(_):
        """As on a device: within a backward pass, which the trainer waits for."""
        trigger = torch.zeros((), requires_grad=True)
        trigger.register_hook(lambda _: optimizer.step())
        engine = torch.autograd.Variable._execution_engine.run_backward
        pool.submit(engine, (trigger,), (torch.ones(()),), False, False, (), True, True).result()

    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model[0].weight.register_hook(step_on_another_thread)
    with ThreadPoolExecutor(1) as pool, traintape.record(model, optimizer, path, strict=True):
        for images, labels in batches(3):
            F.cross_entropy(model(images), labels).backward()
    assert (Trace(path).unseen, len(Trace(path).of("step", "SGD"))) == (set(), 3)


@pytest.mark.usefixtures("in_a_folder_of_its_own")
def test_under_the_launcher_threads_share_a_trace_and_do_each_other_no_harm():
    done = launch_and_compare([], PROGRAMS / "threaded_sweep.py")
    assert "Warning" not in done.stderr
    assert len(Trace("trace.parquet").of("update").filter(pl.col("name").str.ends_with("0.weight"))) >= 4 * 50
