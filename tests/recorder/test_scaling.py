"""Runs whose cost must follow what a step touches: a large table with sparse gradients, and many optimizers."""

import sys

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adagrad, SparseAdam

import traintape
from traintape import _native
from traintape._measure.meter import Meter

ROWS, WIDTH, STEPS = 25_000, 48, 6
OPTIMIZERS = {
    "SGD": lambda weights: SGD(weights, lr=0.5),
    "momentum": lambda weights: SGD(weights, lr=0.5, momentum=0.9),
    "Adagrad": lambda weights: Adagrad(weights, lr=0.5),
    "SparseAdam": lambda weights: SparseAdam(list(weights), lr=0.5),
}
#: What the program does to the table between steps.
MEDDLING = {
    "nothing": lambda table, step: None,
    "one row": lambda table, step: table.weight[20_000 + step].fill_(step),
    "all rows through data": lambda table, step: table.weight.data.mul_(0.9),
    "a NaN": lambda table, step: table.weight[7].fill_(torch.nan) if step == 3 else None,
}


def statistics(tensor):
    finite = tensor[tensor.isfinite()].double()
    floats = [finite.norm(), finite.mean(), finite.std(correction=0), finite.min(), finite.max()]
    return [value.item() for value in (*floats, (tensor == 0).sum(), tensor.isnan().sum())] + [tensor.numel()]


def recorded_statistics(trace, kind):
    columns = ["l2", "mean", "std", "min", "max", "zero_count", "nan_count", "numel"]
    return [pytest.approx(list(row), rel=1e-5, abs=1e-8) for row in trace.of(kind).select(columns).iter_rows()]


def table_run(expected, optimizer="SGD", meddling="nothing"):
    def train(record):
        table = nn.Embedding(ROWS, WIDTH, sparse=True)
        with torch.no_grad():
            table.weight[7, 0] = 9  # The largest element lies in a row that shrinks at each step.
        stepper = OPTIMIZERS[optimizer](table.parameters())
        expected.update(weight=[], update=[], grad=[])
        with record(table, stepper):
            for step in range(STEPS):
                with torch.no_grad():
                    MEDDLING[meddling](table, step)
                before = table.weight.detach().clone()
                stepper.zero_grad()
                ids = torch.cat([torch.tensor([7, 7, 0, ROWS - 1]), torch.randint(ROWS, (60,))]).reshape(8, 8)
                (table(ids).square().sum() / 16).backward()
                expected["grad"].append(statistics(table.weight.grad.to_dense()))
                stepper.step()
                expected["weight"].append(statistics(table.weight.detach()))
                expected["update"].append(statistics(table.weight.detach() - before))
        return table

    return train


@pytest.mark.parametrize(
    ("optimizer", "meddling"), [*((name, "nothing") for name in OPTIMIZERS), *(("SGD", own) for own in [*MEDDLING][1:])]
)
def test_a_sparse_table_has_the_statistics_of_the_whole(recorded, optimizer, meddling):
    trace = recorded(table_run(expected := {}, optimizer, meddling))
    for kind in expected:
        assert expected[kind] == recorded_statistics(trace, kind), kind


@pytest.mark.parametrize("every", [1, 2])
def test_a_sparse_table_is_never_copied_and_is_read_whole_only_at_the_start(recorded, monkeypatch, every):
    def counting(function):
        def counted(*arguments):
            tensors = [own for argument in arguments for own in (argument if type(argument) is list else [argument])]
            large = [own for own in tensors if isinstance(own, torch.Tensor) and own.numel() == ROWS * WIDTH]
            calls.extend(function.__name__ for own in large if not own.is_sparse)
            return function(*arguments)

        return counted

    calls = []
    for owner, name in [(_native, "read"), (_native, "read_all"), (_native, "read_updates"), (Meter, "snapshot")]:
        monkeypatch.setattr(owner, name, counting(getattr(owner, name)))
    trace = recorded(table_run(expected := {}), every=every)
    assert calls == ["read"]
    assert expected["weight"][::every] == recorded_statistics(trace, "weight")
    assert expected["update"][::every] == recorded_statistics(trace, "update")


def test_a_sparse_table_of_which_a_step_touches_most_is_measured_whole(recorded, monkeypatch):
    monkeypatch.setattr(sys.modules[__name__], "ROWS", 200)
    monkeypatch.setattr(sys.modules[__name__], "WIDTH", 6000)
    trace = recorded(table_run(expected := {}))
    assert expected["update"] == recorded_statistics(trace, "update")


def work_of_a_step(layers, path):
    """The lines of Python that it runs, and the tensors that the recorder's native code looks through."""
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(layers)))
    optimizers = {weight: SGD([weight], 1e-3) for weight in model.parameters()}
    for weight in model.parameters():
        weight.register_post_accumulate_grad_hook(lambda own: optimizers[own].step() or optimizers[own].zero_grad())
    work = [0]

    def count(frame, event, result):
        work[0] += len(result[1]) if event == "return" and frame.f_code.co_name == "outline" else 1
        return count

    with traintape.record(model, list(optimizers.values()), path, strict=True):
        for tracer in (None, None, count):
            sys.settrace(tracer)
            model(torch.randn(8, 4)).square().mean().backward()
            sys.settrace(None)
    return work[0]


def test_many_optimizers_cost_linear_time(path):
    assert work_of_a_step(80, path) < 8.1 * work_of_a_step(10, path)
