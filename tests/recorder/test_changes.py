"""Programs that rebuild parts of their model or optimizer while they run."""

import copy
import gc
import weakref

import torch
from torch import nn

import traintape
from harness import Trace, batches, fit, mlp


def around(recorded, change, between=()):
    """Three steps, the change, and three more."""

    def train(record):
        model = mlp(*copy.deepcopy(between))
        optimizer = torch.optim.SGD(model[0].parameters(), lr=0.1, momentum=0.5)
        with record(model, optimizer):
            fit(model, optimizer, batches(3))
            change(model, optimizer)
            fit(model, optimizer, [(images.to(model[0].weight.dtype), labels) for images, labels in batches(3)])
        return model

    return recorded(train)


def history(trace, name, *keys):
    """Each description of a parameter: its step, and one of its details."""
    found = []
    for step, detail in zip(trace.of("tensor", name)["step"], trace.details("tensor", name), strict=True):
        for key in keys:
            detail = detail[key]
        found.append((step, detail))
    return found


def test_freezing(recorded):
    trace = around(recorded, lambda model, _: model[2].requires_grad_(False))
    assert history(trace, "2.weight", "parameter", "requires_grad") == [(0, True), (3, False)]


def test_casting(recorded):
    trace = around(recorded, lambda model, _: model.double())
    assert history(trace, "0.weight", "dtype") == [(0, "float32"), (3, "float64")]
    assert (trace.of("update", "0.weight")["l2"] > 0).to_list() == [True] * 6


def test_a_further_group(recorded):
    trace = around(recorded, lambda model, optimizer: optimizer.add_param_group({"params": model[2].parameters()}))
    assert history(trace, "2.weight", "parameter", "group") == [(0, None), (3, 1)]


def test_a_setting(recorded):
    trace = around(recorded, lambda _, optimizer: optimizer.param_groups[0].update(momentum=0.9))
    assert [detail["groups"][0]["momentum"] for detail in trace.details("optimizer")] == [0.5, 0.9]


def test_a_replaced_parameter(recorded):
    trace = around(recorded, lambda model, _: setattr(model[2], "bias", nn.Parameter(torch.full((10,), 7.0))))
    assert (trace.of("weight", "2.bias")["mean"] == 7).to_list() == [False] * 3 + [True] * 3


def test_a_replaced_buffer(recorded):
    def change(model, _):
        model[1].num_batches_tracked = torch.tensor(100)

    trace = around(recorded, change, between=[nn.BatchNorm1d(32).requires_grad_(False)])
    assert trace.of("buffer", "1.num_batches_tracked")["mean"].to_list()[3:] == [101, 102, 103]


def test_a_further_layer(recorded):
    trace = around(recorded, lambda model, _: model.append(nn.Linear(10, 10)))
    assert trace.of("grad", "3.weight")["step"].to_list() == [3, 4, 5]


def test_a_layer_that_is_taken_out_is_not_kept_alive(path):
    model = mlp(nn.Linear(32, 32))
    optimizer = torch.optim.SGD(model[0].parameters(), lr=0.1)
    with traintape.record(model, optimizer, path, strict=True):
        fit(model, optimizer, batches(2))
        weight = weakref.ref(model[1].weight)
        model[1] = nn.Identity()
        gc.collect()
        assert weight() is None
        fit(model, optimizer, batches(1))
    assert Trace(path).of("weight", "1.weight")["step"].to_list() == [0, 1]
