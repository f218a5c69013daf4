"""The recorder holds on to nothing, asks nothing of the program's objects, and makes nothing dense."""

import gc
import weakref

import pytest
import torch
from test_statistics import assert_right, noise, through_a_module
from torch import nn
from torch.utils import data
from torch.utils._python_dispatch import TorchDispatchMode

import traintape
from harness import PROGRAMS, Trace, batches, digits, fit, launch_and_compare, mlp, ordinary, printed, python
from traintape._measure import sparse
from traintape._measure.meter import Meter


def test_any_tensor_of_the_run_can_be_swapped(path):
    def swap(tensor):
        torch.utils.swap_tensors(tensor, tensor.detach().clone())

    model = mlp(nn.BatchNorm1d(32))
    optimizer = torch.optim.Adam(model.parameters())
    with traintape.record(model, optimizer, path, strict=True):
        for batch in data.DataLoader(data.TensorDataset(*(part[:32] for part in digits())), 16):
            fit(model, optimizer, [batch])
            with torch.no_grad():
                output = model(batch[0])
            gradient, model[0].weight.grad = model[0].weight.grad, None
            for tensor in (*batch, output, gradient, *model.buffers()):
                swap(tensor)
        for parameter in model.parameters():
            torch.utils.swap_tensors(parameter, nn.Parameter(parameter.detach() + 0))
        fit(model, optimizer, batches(1))
    trace = Trace(path)
    assert (len(trace.of("initial_weight", "0.weight")), len(trace.of("update", "0.weight"))) == (1, 3)


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_dead_model_takes_its_snapshot_with_it_and_leaves_its_last_step(path, monkeypatch, by_hand):
    def snapshot(*arguments, take=Meter.snapshot):
        copy = take(*arguments)
        copies.append(weakref.ref(copy))
        return copy

    copies, model = [], mlp()
    monkeypatch.setattr(Meter, "snapshot", snapshot)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with traintape.record(model, None if by_hand else optimizer, path, strict=True):
        for images, labels in batches(2):
            nn.functional.cross_entropy(model(images), labels).backward()
            model[0].weight.data.sub_(model[0].weight.grad) if by_hand else optimizer.step()
        weight = weakref.ref(model[0].weight.untyped_storage())
        assert any(link() is not None for link in copies)
        del model, optimizer
        gc.collect()
        assert all(link() is None for link in (weight, *copies))
    assert len(Trace(path).of("update", "0.weight")) == 2


def test_a_container_that_is_made_for_the_call_still_names_its_models(path):
    model = mlp()
    with traintape.record(nn.ModuleDict({"net": model}), None, path, strict=True):
        fit(model, torch.optim.Adam(model.parameters()), batches(2))
    assert len(Trace(path).of("update", "net.0.weight")) == 2


class Counted(data.Dataset):
    asked = 0

    def __len__(self):
        self.asked += 1
        return 20

    def __getitem__(self, index):
        return digits()[0][index], digits()[1][index]


class OwnSampler:
    def __iter__(self):
        return iter(range(20))

    def __len__(self):
        raise AssertionError("the bare run never asks")


@pytest.mark.parametrize(
    ("options", "lengths"),
    [
        ({}, [3, 3]),
        ({"shuffle": True, "drop_last": True}, [2, 2]),
        ({"sampler": data.SubsetRandomSampler(range(9))}, [2, 2]),
        ({"sampler": data.WeightedRandomSampler([1] * 20, 30)}, [4, 4]),
        ({"sampler": OwnSampler()}, [None, 3]),
    ],
)
def test_an_epochs_length_is_known_without_asking_for_it(recorded, options, lengths):
    def train(record):
        model, samples = mlp(), Counted()
        optimizer, loader = torch.optim.Adam(model.parameters()), data.DataLoader(samples, 8, **options)
        with record(model, optimizer):
            fit(model, optimizer, (batch for _ in range(2) for batch in loader))
        return [model, torch.tensor(samples.asked)]

    loaders = [detail["loader"] for detail in recorded(train).details("pass")]
    assert {(own["epoch"], own.get("batches")) for own in loaders} == set(enumerate(lengths))


def with_duplicates(dense):
    halves = (dense / 2).to_sparse()
    return torch.sparse_coo_tensor(halves.indices().repeat(1, 2), halves.values().repeat(2), dense.shape)


SPARSE = {
    "coo": torch.Tensor.to_sparse,
    "coo with duplicates": with_duplicates,
    "coo with dense axes": lambda dense: dense.to_sparse(1),
    "csr": lambda dense: dense.to_sparse_csr(dense_dim=dense.dim() - 2),
    "csc": lambda dense: dense.to_sparse_csc(dense_dim=dense.dim() - 2),
    "bsr": lambda dense: dense.to_sparse_bsr((2, 3), dense_dim=dense.dim() - 2),
    "bsc": lambda dense: dense.to_sparse_bsc((2, 3), dense_dim=dense.dim() - 2),
}
PADDED = torch.tensor([[7, 0, 3, 0, 0, 0], [0] * 6, [0, 0, 0, 0, 0, 9], [-1, 2, 0, 0, 0, 0]])
EXACT = {
    **{
        f"{name}, {axes} axes": make(noise(*(4, 6, 2)[:axes]).relu())
        for name, make in SPARSE.items()
        for axes in (2, 3)
    },
    "batched csr": noise(3, 4, 6).triu().to_sparse_csr(),
    "batched bsc": noise(3, 4, 6).triu().to_sparse_bsc((2, 2)),
    "integers": (noise(5, 5) * 2).int().to_sparse_csr(),
    **{f"padded token ids, {name}": SPARSE[name](PADDED) for name in SPARSE if "duplicates" not in name},
    "flags with duplicates": torch.sparse_coo_tensor([[0, 0, 2]], [True, True, True], (4,)),
    "half with duplicates": with_duplicates(noise(4, 6).half()),
    "no elements": torch.zeros(3, 3).to_sparse_csc(),
}


@pytest.mark.parametrize("tensor", EXACT.values(), ids=EXACT)
def test_a_sparse_tensor_has_the_statistics_and_the_fingerprints_of_the_dense_one(tensor):
    meter, dense = Meter(), tensor.to_dense()
    assert_right(dict(meter.tensor(tensor).statistics()), dense)
    assert meter.samples(tensor).fingerprints() == meter.samples(dense).fingerprints()


def diagonal(size):
    return torch.sparse_coo_tensor(torch.arange(6).repeat(2, 1), torch.full((6,), 2.0), (size, size))


HUGE = 600_000


def one_block(layout):
    starts = torch.arange(HUGE // 2 + 1).clamp_max(1)
    return torch.sparse_compressed_tensor(starts, [0], torch.full((1, 2, 2), 2.0), (HUGE, HUGE), layout=layout)


@pytest.mark.parametrize(
    "make",
    [
        lambda: diagonal(HUGE),
        lambda: diagonal(3_000_000_000),
        lambda: diagonal(HUGE).to_sparse_csr(),
        lambda: diagonal(HUGE).to_sparse_csc(),
        lambda: one_block(torch.sparse_bsr),
        lambda: one_block(torch.sparse_bsc),
        lambda: torch.full((1, 1), 2.0).expand(HUGE, HUGE),
        lambda: torch.full((HUGE, 1), 2.0 + 0j).expand(HUGE, HUGE),
    ],
)
def test_a_tensor_that_would_take_terabytes_if_it_were_dense_is_recorded(make, path):
    trace = through_a_module(tensor := make(), path)
    for row in (trace.row("batch"), trace.row("output")):
        assert (row["numel"], row["max"]) == (tensor.numel(), 2)


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_a_sparse_weight_and_its_gradient_are_recorded(path, layout):
    model = nn.ParameterDict({"edges": diagonal(HUGE).coalesce().to_sparse(layout=layout)})
    with traintape.record(model, None, path, strict=True) as tape:
        model["edges"].grad = model["edges"].detach().clone()
        torch.ones(1, requires_grad=True).sum().backward()
        tape.step()
    for kind in ("weight", "grad"):
        assert Trace(path).row(kind, "edges")["l2"] == pytest.approx(24**0.5)


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc])
def test_a_sparse_activation_and_its_gradient_are_recorded(recorded, layout):
    class Sparsify(nn.Module):
        def forward(self, dense):
            return dense.relu().to_sparse(layout=layout)

    class Densify(nn.Module):
        def forward(self, stored):
            return stored.to_dense()

    trace = recorded(ordinary(lambda: mlp(Sparsify(), Densify())))
    for kinds in (("output", "1", "output", "2"), ("grad_output", "1", "grad_input", "2")):
        assert trace.row(*kinds[:2], step=0)["l2"] == pytest.approx(trace.row(*kinds[2:], step=0)["l2"])


class Ops(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.waits = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags) or "coalesce." in str(op):
            self.waits.append(op)
        return op(*args, **kwargs or {})


def test_the_sparse_reducer_never_waits_for_a_device():
    for tensor in EXACT.values():
        sparse.fingerprints(tensor)  # The sum over a sample of zeros is taken once, on the host.
        with Ops() as ops:
            sparse.stored_values(tensor), sparse.fingerprints(tensor)
        assert ops.waits == []


@pytest.mark.usefixtures("in_a_folder_of_its_own")
def test_a_deep_graph_is_freed_without_overflowing_the_stack():
    launched = launch_and_compare([], PROGRAMS / "unrolled.py")
    assert printed(python(PROGRAMS / "unrolled.py", "record")) == printed(launched)
    assert len(Trace("trace.parquet").of("grad_output")) == 2 * 2000


@pytest.mark.usefixtures("in_a_folder_of_its_own")
@pytest.mark.parametrize(
    ("given", "advice"),
    [
        ("s3://bucket/trace.parquet", "it is a URL (s3://)"),
        ("logs/", "name a file in that folder, such as logs/trace.parquet"),
        ("logs/.", "it is a folder"),
    ],
)
def test_an_address_or_a_folder_is_refused_with_its_remedy(given, advice, tmp_path):
    for begin in (traintape.record, traintape.start):
        with pytest.raises((OSError, ValueError)) as raised:
            begin(mlp(), None, given)
        assert advice in str(raised.value)
    assert advice in python("-m", "traintape", "-o", given, PROGRAMS / "classify.py", status=2).stderr
    assert not list(tmp_path.iterdir())
