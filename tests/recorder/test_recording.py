"""What the PyTorch front end finds in a plain loop, against values taken by hand."""

import copy
import dataclasses
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import traintape
from harness import SHOWS_KEYWORDS, Trace, batches, digits, fit, mlp, ordinary
from traintape._runtime.options import Options


def norm(tensor):
    return pytest.approx(tensor.double().norm().item(), rel=1e-6)


def test_each_row_holds_its_tensor(path):
    model = mlp(nn.BatchNorm1d(32), nn.Tanh())
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    fit(model, optimizer, batches(1))
    twin, [(images, labels)] = copy.deepcopy(model), batches(2, first=1)
    with traintape.record(model, optimizer, path, strict=True):
        [loss] = fit(model, optimizer, [(images, labels)])

    twin.zero_grad()
    activations = [images]
    for layer in twin:
        activations.append(layer(activations[-1]))
        activations[-1].retain_grad()
    F.cross_entropy(activations[-1], labels).backward()
    trace = Trace(path)
    for at in range(4):
        assert trace.row("input", str(at))["l2"] == norm(activations[at])
        assert trace.row("output", str(at))["l2"] == norm(activations[at + 1])
        assert trace.row("grad_output", str(at))["l2"] == norm(activations[at + 1].grad)
        assert at == 0 or trace.row("grad_input", str(at))["l2"] == norm(activations[at].grad)
    for (name, before), after in zip(twin.named_parameters(), model.parameters(), strict=True):
        change = after.double() - before.double()
        assert trace.row("initial_weight", name)["l2"] == norm(before)
        assert trace.row("grad", name)["l2"] == norm(before.grad)
        assert trace.row("weight", name)["l2"] == norm(after)
        assert trace.row("update", name)["l2"] == norm(change)
        assert trace.row("update", name)["mean_abs"] == pytest.approx(change.abs().mean().item(), rel=1e-6)
    assert trace.row("buffer", "1.running_var")["l2"] == norm(model[1].running_var)
    assert (trace.values("loss"), trace.values("lr")) == ([loss], [0.01])
    assert trace.row("batch", "inputs")["l2"] == norm(images)
    assert trace.row("batch", "targets")["l2"] == norm(labels)
    assert len(trace.samples("inputs")[0]) == trace.row("batch", "inputs")["value"] == len(images)


def test_a_rows_key_is_unique(recorded):
    shared = nn.Tanh()
    rows = recorded(ordinary(lambda: mlp(shared, nn.Linear(32, 32), shared))).rows
    key = ["run", "rank", "step", "pass", "backward", "optimizer", "kind", "name", "role", "call", "index"]
    assert not rows.select(key).is_duplicated().any()
    assert rows["order"].to_list() == list(range(len(rows)))


def test_a_missing_gradient_is_not_a_zero_one(recorded):
    def make():
        model = mlp()
        model.unused = nn.Parameter(torch.ones(3))
        return model

    row = recorded(ordinary(make)).row("grad", "unused", step=0)
    assert (row["l2"], row["numel"]) == (None, None)


def test_an_update_is_whatever_changed_the_weight(path):
    model = nn.Linear(64, 10)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    with traintape.record(model, optimizer, path):
        fit(model, optimizer, batches(1))
        model.bias.data.add_(2)
        fit(model, optimizer, batches(1))
    assert Trace(path).of("update", "bias")["mean"].to_list() == pytest.approx([0, 2])


@dataclasses.dataclass
class Pair:
    first: torch.Tensor
    rest: list


class Nested(nn.Linear):
    def forward(self, given, *, shift):
        x = super().forward(given["x"][0]) + shift
        return {"pair": Pair(x, [(2 * x, None), "text"]), "size": 3}


def test_nested_inputs_and_outputs_are_walked(path):
    model, x, shift = Nested(4, 2), torch.randn(3, 4), torch.ones(2)
    with traintape.record(model, None, path, strict=True):
        pair = model({"x": (x, 5)}, shift=shift)["pair"]
        pair.rest[0][0].sum().backward()
    trace = Trace(path)
    assert [row["l2"] for row in trace.exact("input")] == [norm(x), *[norm(shift)] * SHOWS_KEYWORDS]
    assert [row["l2"] for row in trace.exact("output")] == [norm(pair.first), norm(2 * pair.first)]
    assert trace.of("grad_output").sort("index")["mean"].to_list() == [2, 1]


class TwoLosses(nn.Linear):
    def forward(self, images, labels):
        logits = super().forward(images)
        return {"class": F.cross_entropy(logits, labels), "size": logits.square().mean()}


def test_terms_keep_their_variables_names_in_a_function_that_calls_eval_on_its_model(path):
    model, [(images, labels)] = mlp(), batches(1)
    with traintape.record(model, None, path, strict=True):
        model.eval()
        error, size = torch.nn.functional.cross_entropy(model(images), labels), model[0].weight.norm()
        (error + size).backward()
    assert Trace(path).names("scalar", role="component") == {"error", "size"}


def test_a_dict_of_losses_gives_the_weighted_components(path):
    model = TwoLosses(64, 10)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with traintape.record(model, optimizer, path, strict=True) as tape:
        losses = model(*batches(1)[0])
        (losses["class"] + 0.25 * losses["size"]).backward()
        optimizer.step()
        tape.log(accuracy=0.5, loss=torch.tensor(7.0))
    trace = Trace(path)
    assert trace.values("class", role="component") == [losses["class"].item()]
    assert trace.values("size", role="component") == [0.25 * losses["size"].item()]
    assert trace.values("accuracy", role="logged", step=0) == [0.5]
    assert trace.values("logged/loss") == [7]


def test_the_terms_of_a_sum_are_named_after_their_variables(path):
    model, [(images, labels)] = mlp(), batches(1)

    def step():
        error = F.cross_entropy(model(images), labels)
        penalty = model[0].weight.abs().sum()
        ((error + 0.01 * penalty) / 2).backward()
        return error, penalty

    with traintape.record(model, None, path, strict=True):
        error, penalty = step()
    trace = Trace(path)
    assert trace.values("error") == [pytest.approx(error.item() / 2)]
    assert trace.values("penalty") == [pytest.approx(penalty.item() / 200)]


def test_the_batch_is_what_the_loader_yielded(path):
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    loader = DataLoader(TensorDataset(*(part[:48] for part in digits())), batch_size=16)
    with traintape.record(model, optimizer, path, strict=True):
        for _ in range(2):
            fit(model, optimizer, ((images + torch.randn(16, 64), labels) for images, labels in loader))
    fingerprints = Trace(path).of("batch", "inputs")["fingerprint"].to_list()
    assert fingerprints[:3] == fingerprints[3:]
    assert len(set(fingerprints)) == 3


def test_each_part_of_a_loaded_batch_that_is_cut_up_is_a_batch_of_its_own(path):
    optimizer = torch.optim.Adam((model := mlp()).parameters())
    images, labels = (part[:48] for part in digits())
    with traintape.record(model, optimizer, path, strict=True):
        for batch in DataLoader(TensorDataset(images, labels), batch_size=24):
            for inputs, targets in zip(*(part.chunk(3) for part in batch), strict=True):
                F.cross_entropy(model(inputs), targets).backward()
            optimizer.step()
    for name, whole in (("inputs", images), ("targets", labels)):
        means = [part.float().mean().item() for part in whole.chunk(6)]
        assert Trace(path).of("batch", name)["mean"].to_list() == pytest.approx(means, rel=1e-4)


def test_every_thins_tensors_but_not_scalars_and_an_update_is_one_steps_worth(recorded):
    train = ordinary(mlp, batches(7))
    whole = recorded(train)
    samples, thin = whole.samples(None), recorded(train, every=3)
    for kind in ("output", "grad_output", "grad", "weight", "update"):
        assert set(thin.of(kind)["step"]) == {0, 3, 6}, kind
    assert thin.values("loss") == whole.values("loss")
    assert thin.samples(None) == samples
    assert thin.of("update", step=6)["l2"].to_list() == whole.of("update", step=6)["l2"].to_list()


def test_globs_select_names(recorded):
    trace = recorded(ordinary(mlp), include=["0", "2.*"], exclude="*.bias")
    assert (trace.names("output"), trace.names("weight")) == ({"0"}, {"0.weight", "2.weight"})


def test_updates_can_be_left_out(recorded):
    trace = recorded(ordinary(mlp), updates=False)
    assert (len(trace.of("update")), len(trace.of("weight"))) == (0, 12)


@pytest.mark.parametrize("is_told", [False, True])
def test_a_loop_that_updates_by_hand_gets_steps(recorded, is_told):
    def train(record):
        model = mlp()
        with record(model) as tape:
            for at, (images, labels) in enumerate(batches(6)):
                F.cross_entropy(model(images), labels).backward()
                if at % 2:
                    for parameter in model.parameters():
                        parameter.data -= 0.1 * parameter.grad
                    model.zero_grad()
                    if is_told:
                        tape.step()
        return model

    trace = recorded(train)
    assert trace.of("backward")["step"].to_list() == [0, 0, 1, 1, 2, 2]
    expected = [pytest.approx(0.1 * gradient, rel=1e-4) for gradient in trace.of("grad")["l2"]]
    assert trace.of("update")["l2"].to_list() == expected


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((mlp(), "trace.parquet"), {}, "the second argument is the optimizer"),
        ((mlp().parameters(),), {}, "give a torch.nn.Module"),
        (([],), {}, "no model to record"),
        ((mlp(),), {"evry": 2}, "did you mean 'every'"),
        ((mlp(),), {"every": 0}, "at least 1"),
        ((mlp(),), {"max_size": "2 gigs"}, "such as '500MB'"),
        ((mlp(),), {"max_size": -(10**9)}, "such as '500MB'"),
        ((mlp(),), {"max_size": 2}, "at least '100kB'"),
        ((mlp(),), {"include": 3}, "not a glob pattern"),
        ((mlp(), None, "no/such/trace.parquet"), {}, "create its folder first"),
    ],
)
def test_a_bad_call_names_its_remedy_and_writes_nothing(arguments, options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises((TypeError, ValueError, FileNotFoundError), match=message):
        traintape.record(*arguments, **options)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("given", "size"),
    [("1.5MB", 1_500_000), (" 2 gib ", 2 << 30), ("300k", 300_000), (2e9, 2 * 10**9), (10**30, sys.maxsize)],
)
def test_a_size_is_a_number_or_a_text(given, size):
    assert Options.checked({"max_size": given}).max_size == size


def test_globs_that_match_nothing_get_a_warning(recorded):
    with pytest.warns(RuntimeWarning, match="matches no module or parameter"):
        recorded(ordinary(mlp), include="nope*")
