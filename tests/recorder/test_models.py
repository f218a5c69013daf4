"""Models as people build them, each ending on the bare run's bits."""

import copy
import functools
import io
import queue
import random
import sys
import threading
import warnings
from types import SimpleNamespace

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils import checkpoint as checkpoints
from torch.utils.data import DataLoader

import traintape
from harness import HAS_TORCHSCRIPT, Trace, batches, fit, mlp, ordinary, python
from traintape._measure.meter import Meter


def norms(trace, kinds=("input", "output", "grad_input", "grad_output", "grad")):
    rows = trace.rows.filter(trace.rows["kind"].is_in(kinds)).select("step", "kind", "name", "call", "l2").rows()
    return sorted(rows)


class Checkpointed(nn.Sequential):
    def __init__(self, **options):
        block = nn.Sequential(nn.Linear(32, 32), nn.Dropout(), nn.Tanh(), nn.Linear(32, 32))
        super().__init__(nn.Linear(64, 32), block, nn.Linear(32, 10))
        self.options = options

    def forward(self, x):
        first, block, last = self
        return last(checkpoints.checkpoint(block, first(x), **self.options) if self.options else block(first(x)))


def keep_products():
    return checkpoints.create_selective_checkpoint_contexts([torch.ops.aten.addmm.default])


@pytest.mark.parametrize(
    "options",
    [{"use_reentrant": True}, {"use_reentrant": False}, {"use_reentrant": False, "context_fn": keep_products}],
)
def test_checkpointing_gives_the_rows_of_a_plain_run(recorded, options):
    if "context_fn" in options and not hasattr(checkpoints, "create_selective_checkpoint_contexts"):
        pytest.skip("this PyTorch has no selective checkpointing")
    assert norms(recorded(ordinary(lambda: Checkpointed(**options)))) == norms(recorded(ordinary(Checkpointed)))


def test_in_place_layers_and_views_give_the_rows_of_copying_ones(recorded):
    def make(inplace):
        layers = nn.Unflatten(1, (1, 8, 8)), nn.Conv2d(1, 2, 3), nn.Flatten(), nn.ReLU(inplace), nn.Linear(72, 10)
        return lambda: nn.Sequential(*layers).apply(lambda layer: getattr(layer, "reset_parameters", int)())

    assert norms(recorded(ordinary(make(True)))) == norms(recorded(ordinary(make(False))))


class Reshaping(nn.Linear):
    """Returns a view of a result, and may use that result in another way too."""

    def __init__(self, other_use, copies):
        super().__init__(64, 32)
        self.other_use, self.copies, self.kept = other_use, copies, None

    def forward(self, x):
        result = super().forward(x)
        self.kept = {"earlier": torch.square, "later": lambda own: own, "view": torch.t}.get(self.other_use, len)(
            result
        )
        view = result.view(-1, 4, 8).transpose(1, 2)
        self.kept = result.square() if self.other_use == "between" else self.kept
        return view.clone() if self.copies else view


@pytest.mark.parametrize("other_use", [None, "earlier", "between", "later", "view"])
def test_a_views_gradient_leaves_out_other_uses_of_its_base(recorded, other_use):
    def train(record, copies):
        model = Reshaping(other_use, copies)
        with record(model):
            output = model(batches(1)[0][0])
            (output.sin().sum() + (model.kept.cos().sum() if other_use else 0)).backward()
        return model.weight.grad

    view, copied = (recorded(functools.partial(train, copies=own)).row("grad_output")["l2"] for own in (False, True))
    assert view == pytest.approx(copied, rel=1e-6)


def test_a_shared_weight_has_one_name_and_each_call_its_number(recorded):
    def make():
        twice, twin = nn.Linear(32, 32), nn.Linear(32, 32)
        twin.weight = twice.weight
        return mlp(twice, nn.Tanh(), twice, twin)

    trace = recorded(ordinary(make))
    assert {"1.weight", "4.bias"} <= trace.names("grad") and not {"3.weight", "4.weight"} & trace.names("grad")
    assert trace.of("output", "1", step=0)["call"].to_list() == [0, 1]
    assert trace.of("grad_output", "1", step=0)["call"].to_list() == [1, 0]


def test_lazy_modules(recorded):
    trace = recorded(
        ordinary(lambda: nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d(), nn.LazyLinear(10))), probe=True
    )
    assert trace.of("update", "0.weight")["numel"].to_list() == [512] * 3


def test_sparse_gradients(recorded):
    data = [((images * 16).long(), labels) for images, labels in batches(3)]

    def train(sparse):
        return ordinary(lambda: nn.EmbeddingBag(100, 10, sparse=sparse), data, lambda own: torch.optim.SGD(own, lr=0.1))

    sparse, dense = (recorded(train(sparse)).row("grad", step=0) for sparse in (True, False))
    assert (sparse["numel"], sparse["zero_count"]) == (1000, dense["zero_count"])
    assert sparse["l2"] == pytest.approx(dense["l2"], rel=1e-5)


class Packing(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.LSTM(8, 10, batch_first=True)

    def forward(self, images):
        lengths = torch.arange(len(images)) % 8 + 1
        return self.rnn(pack_padded_sequence(images.view(-1, 8, 8), lengths, True, enforce_sorted=False))[1][0][0]


def test_packed_sequences(recorded):
    trace = recorded(ordinary(Packing))
    assert trace.row("output", "rnn", step=0, index=0)["numel"] == 2 * 36 * 10
    assert trace.row("grad_output", "rnn", step=0, index=4)["l2"] == trace.row("grad_output", "", step=0)["l2"]


class WithCriterion(nn.Linear):
    def __init__(self):
        super().__init__(64, 10)
        self.criterion = nn.CrossEntropyLoss()

    def forward(self, images, labels):
        return self.criterion(F.linear(images, self.weight, self.bias), labels)


def test_a_model_can_be_copied_saved_and_scripted_while_it_is_recorded(path):
    model, [batch], stored = WithCriterion(), batches(1), nn.Identity()
    stored.function = F.cross_entropy
    with traintape.record(model, None, path, strict=True):
        loss = model(*batch)
        loss.backward()
        torch.save([model, stored], file := io.BytesIO())
        loaded, _ = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
        scripted = (torch.jit.script(model), torch.jit.trace(model, batch)) if HAS_TORCHSCRIPT else ()
        for twin in (copy.deepcopy(model), loaded, *scripted):
            with torch.no_grad():
                assert twin(*batch) == loss
    assert b"traintape" not in file.getvalue()
    assert len(Trace(path).of("output", "", phase="train")) == 1


def test_a_gradient_penalty_is_no_backward_pass_of_its_own(recorded):
    def train(record):
        model = mlp(nn.Tanh())
        optimizer = torch.optim.Adam(model.parameters())
        with record(model, optimizer):
            for images, labels in batches(3):
                images = images.clone().requires_grad_()
                error = F.cross_entropy(model(images), labels)
                [slope] = torch.autograd.grad(error, images, create_graph=True)
                optimizer.zero_grad()
                (error + slope.square().sum()).backward(create_graph=True)
                optimizer.step()
        return model

    with pytest.warns(UserWarning, match="create_graph"):
        trace = recorded(train)
    assert len(trace.of("backward")) == len(trace.of("grad_output", "0")) == 3


class Replicated(nn.Module):
    """What `DataParallel` does on two GPUs: PyTorch's own replicas, each on a thread."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(64, 10)

    def forward(self, images):
        halves = list(images.chunk(2))

        def work(at, replica):
            replica.weight, replica.bias = self.layer.weight * 1, self.layer.bias * 1
            halves[at] = replica(halves[at])

        for at in range(2):
            thread = threading.Thread(target=work, args=(at, self.layer._replicate_for_data_parallel()))
            thread.start(), thread.join()
        return torch.cat(halves)


def test_replicas_go_by_their_originals_name(recorded):
    trace = recorded(ordinary(lambda: nn.DataParallel(Replicated(), device_ids=None)))
    assert sorted(trace.of("grad_output", "layer", step=0).select("call", "numel").rows()) == [(0, 80), (1, 80)]
    assert (len(trace.of("pass")), trace.names("weight")) == (3, {"layer.weight", "layer.bias"})


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA GPUs")
def test_data_parallel_on_two_gpus(recorded):
    data = [(images.cuda(), labels.cuda()) for images, labels in batches(3)]
    trace = recorded(ordinary(lambda: nn.DataParallel(mlp().cuda(), [0, 1]), data))
    assert sorted(trace.of("output", "0", step=0)["call"]) == [0, 1]


def graphs_of(train, record):
    """The result of a run that compiles, and the size of each graph."""
    graphs = []

    def backend(graph, _):
        graphs.append(sum(node.op.startswith("call") for node in graph.graph.nodes))
        return graph

    torch._dynamo.reset()
    return train(record, backend), graphs


@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.parametrize("how", ["wrapper", "in place", "with the loss", "the optimizer too"])
def test_compiling_adds_no_graph_and_no_warning(recorded, how, fullgraph):
    counts = []

    def train(record, backend):
        model, options = Checkpointed(), {"backend": backend, "fullgraph": fullgraph}
        optimizer = torch.optim.Adam(model.parameters())
        forward = torch.compile(model, **options) if how in ("wrapper", "the optimizer too") else model
        if how == "in place":
            model.compile(**options)

        def loss_of(images, labels):
            return F.cross_entropy(forward(images), labels)

        loss_of = torch.compile(loss_of, **options) if how == "with the loss" else loss_of
        step = torch.compile(optimizer.step, backend=backend) if how == "the optimizer too" else optimizer.step
        with record(forward, optimizer), warnings.catch_warnings(record=True) as caught:
            for batch in batches(4):
                optimizer.zero_grad()
                loss_of(*batch).backward()
                step()
        assert [warning for warning in caught if "hooks" in str(warning.message)] == []
        return model

    def counted(record):
        model, graphs = graphs_of(train, record)
        counts.append(graphs)
        return model

    trace = recorded(counted)
    assert counts[0] == counts[1] != []
    assert (len(trace.values("loss")), len(trace.of("update", "0.weight"))) == (4, 4)
    assert trace.unseen == {"activations"}
    # An old PyTorch shows no layer inside a graph, so there may be no pass for the loss function to belong to.
    assert len(trace.of("criterion")) == 4 or (torch.__version__ < "2.10" and how in ("in place", "with the loss"))


def test_inductor_keeps_its_bits_with_dropout(recorded):
    trace = recorded(ordinary(lambda: torch.compile(mlp(nn.GELU(), nn.Dropout()), fullgraph=True)))
    assert len(trace.of("grad_output", "")) == 3
    assert trace.names("output") == {"", "0", "3"} or torch.__version__ < "2.10"
    assert trace.details("mode", "training")[0] == {"modules": ["2"]}


def test_a_transformers_fast_path_stays_on(recorded):
    def train(record):
        model = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
        with record(model), torch.no_grad():
            return model(torch.randn(4, 5, 8))

    assert recorded(train).names("output") == {""}


@pytest.fixture
def broken_meter(monkeypatch):
    monkeypatch.setattr(Meter, "samples", lambda *_: 1 / 0)


def test_an_error_in_the_recorder_warns_once_and_costs_only_its_observation(recorded, broken_meter):
    with pytest.warns(RuntimeWarning, match="ZeroDivisionError") as caught:
        trace = recorded(ordinary(mlp), strict=False)
    assert len(caught) == 1
    assert (trace.unseen, len(trace.of("batch"))) == ({"observation"}, 0)
    assert (len(trace.values("loss")), len(trace.of("update")), len(trace.of("grad_output", "0"))) == (3, 12, 3)


def test_a_panic_in_the_recorder_does_not_end_training(recorded, monkeypatch):
    def panic(*_):
        raise traintape._native.Panic("a kernel panicked")

    monkeypatch.setattr(Meter, "samples", panic)
    with pytest.warns(RuntimeWarning, match="a kernel panicked"):
        assert recorded(ordinary(mlp), strict=False).steps == 3


def test_strict_raises(recorded, broken_meter):
    with pytest.raises(ZeroDivisionError):
        recorded(ordinary(mlp))


def test_leaving_the_block_undoes_every_hook_and_wrap(path):
    def everything():
        loaders = torch.utils.data.dataloader
        owners = [F, torch.autograd, torch.random, torch.amp.GradScaler, nn.Module, loaders.DataLoader]
        owners += [loaders._BaseDataLoaderIter, nn.modules.module, sys.modules["torch.optim.optimizer"]]
        items = [item for owner in owners for name, item in vars(owner).items() if name != "__warningregistry__"]
        state = [len(item) if isinstance(item, dict) else getattr(item, "__code__", id(item)) for item in items]
        return state, sys.meta_path[:], warnings.filters[:]

    model, images = mlp(), batches(1)[0][0].clone().requires_grad_()
    optimizer = torch.optim.Adam(model.parameters())
    fit(model, optimizer, batches(1))
    before = everything()
    with traintape.record(model, optimizer, path):
        assert everything() != before
        fit(model, optimizer, [(images, batches(1)[0][1])])
    assert everything() == before
    assert not images._backward_hooks


def test_a_missing_private_name_costs_one_signal(path):
    program = f"""
import torch, traintape
from torch.utils import _python_dispatch
model = torch.nn.Linear(2, 2)
del _python_dispatch._disable_current_modes
with traintape.record(model, None, {str(path)!r}, strict=True):
    model(torch.ones(3, 2)).sum().backward()
"""
    python("-c", program)
    assert (Trace(path).unseen, len(Trace(path).of("grad"))) == ({"dispatch modes"}, 2)


def test_a_probed_run_keeps_its_bits_and_stores_three_results(recorded):
    trace = recorded(ordinary(lambda: mlp(nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout())), probe=True)
    assert trace.names("probe") == {"differentiable", "gradient_flow", "batch_independence"}
    assert [result["passed"] for result in trace.probed()] == [True] * 3
    assert trace.of("pass")["step"].to_list() == [0, 1, 2]


def test_a_model_can_be_exported_and_traced_symbolically_while_it_is_recorded(path):
    model, [(images, _)] = mlp(), batches(1)
    optimizer = torch.optim.Adam(model.parameters())
    with traintape.record(model, optimizer, path, strict=True):
        exported = torch.export.export(model, (images,), strict=True).module()
        assert torch.equal(exported(images), torch.fx.symbolic_trace(copy.deepcopy(model))(images))
        fit(model, optimizer, batches(2))
        torch.fx.symbolic_trace(model)
    assert Trace(path).of("output", "0")["step"].to_list() == [0, 1]


COLLECTED = []


class Untidy(nn.Linear):
    """Leaves marks wherever a forward pass can."""

    def __init__(self):
        super().__init__(64, 10)
        self.noise = {"numpy": numpy.random.default_rng(0), "python": random.Random(0)}
        self.state = SimpleNamespace(calls=[0], generator=torch.Generator().manual_seed(0))

    def forward(self, x):
        self.state.calls[0] += 1
        shift = self.noise["numpy"].random() + self.noise["python"].random() + self.state.calls[0]
        COLLECTED.append(self.weight.square().sum())
        return super().forward(x + shift * torch.rand(x.shape, generator=self.state.generator))


def test_the_probe_leaves_no_mark_on_what_a_forward_pass_can_reach(recorded):
    def train(record):
        model, features = Untidy(), []
        model.register_forward_hook(lambda _, __, output: features.append(output))
        optimizer = torch.optim.Adam(model.parameters())
        with record(model, optimizer):
            for images, labels in batches(3):
                optimizer.zero_grad()
                (F.cross_entropy(model(images), labels) + sum(COLLECTED) + sum(features).mean()).backward()
                optimizer.step()
                COLLECTED.clear(), features.clear()
        return model

    assert [result["passed"] for result in recorded(train, probe=True).probed()] == [True] * 3


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_the_probe_keeps_out_of_a_checkpoints_recomputation(recorded, use_reentrant):
    trace = recorded(ordinary(lambda: Checkpointed(use_reentrant=use_reentrant)), probe=True)
    assert [result["passed"] for result in trace.probed()] == [True] * 3


def test_a_prefetching_thread_costs_no_observation(recorded):
    def train(record):
        model, ready = mlp(), queue.Queue(4)
        optimizer = torch.optim.Adam(model.parameters())
        loader = DataLoader(batches(100, size=4), batch_size=None, generator=torch.Generator())
        with record(model, optimizer):
            threading.Thread(target=lambda: [ready.put([part.clone() for part in batch]) for batch in loader]).start()
            fit(model, optimizer, (ready.get() for _ in loader.dataset))
        return model

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        trace = recorded(train)
    finally:
        sys.setswitchinterval(interval)
    assert trace.of("batch", "inputs")["l2"].to_list() == trace.of("input", "")["l2"].to_list()


def test_a_frozen_weight_that_moves_through_data_is_still_followed(path):
    model = mlp()
    model[0].requires_grad_(False)
    optimizer = torch.optim.Adam(model[2].parameters())
    with traintape.record(model, optimizer, path, strict=True):
        for step, batch in enumerate(batches(12)):
            model[0].bias.data.fill_(step)
            model[0].weight.fill_(step // 10)
            fit(model, optimizer, [batch])
    assert Trace(path).of("weight", "0.bias")["max"].to_list() == list(range(12))
    assert Trace(path).of("weight", "0.weight")["max"].to_list() == [0] * 10 + [1] * 2
