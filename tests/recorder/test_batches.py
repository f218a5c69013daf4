"""Each pass has the batch that it trained on, with its inputs and its targets told apart."""

import itertools
import json

import accelerate
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import traintape
from harness import PROGRAMS, Trace, python


class Numbered(IterableDataset):
    """The inputs of batch N have a mean just above N."""

    def __iter__(self):
        return ((number // 16 + 0.1 * torch.rand(3), torch.zeros(1)) for number in range(192))


def means(path, name, **columns):
    return [row["mean"] for row in Trace(path).exact("batch", name, **columns)]


def skipping_one(loader):
    return (batch for number, batch in enumerate(loader) if number != 2)


def resumed(loader):
    return accelerate.skip_first_batches(accelerate.Accelerator(cpu=True).prepare(loader), 5)


def fetching_ahead(loader):
    batches = skipping_one(loader)
    while ahead := list(itertools.islice(batches, 3)):
        yield from ahead


@pytest.mark.parametrize(
    ("source", "change"),
    [
        (skipping_one, torch.clone),
        (skipping_one, torch.neg),
        (resumed, torch.clone),
        (fetching_ahead, torch.clone),
        (fetching_ahead, lambda x: x.double()),
    ],
)
def test_a_skipped_batch_shifts_no_later_one(path, source, change):
    model, trained_on = nn.Linear(3, 1).to(change(torch.ones(1)).dtype), []
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    with traintape.record(model, optimizer, path, strict=True):
        for x, y in source(DataLoader(Numbered(), 16)):
            trained_on.append(int(x[0, 0]))
            F.mse_loss(model(change(x)), change(y)).backward()
            optimizer.step()
    assert [int(mean) for mean in means(path, "inputs")] == trained_on


def test_nor_on_a_device_that_is_never_waited_for(path):
    trained_on, waits = json.loads(python(PROGRAMS / "skipping_on_device.py", path).stdout)
    assert [int(mean) for mean in means(path, "inputs")] == trained_on == list(range(5, 12))
    assert [int(mean) for mean in means(path, "targets")] == [-number for number in trained_on]
    assert waits == []


BATCHES = {
    "index last": lambda x, y, index: (x, y, index),
    "index first": lambda x, y, index: (index, x, y),
    "weight": lambda x, y, index: (x, y, index / 7),
    "file names": lambda x, y, index: (x, y, ["a.png"] * len(x)),
    "targets first": lambda x, y, index: (y, x),
    "other keys": lambda x, y, index: {"pixels": x, "digit": y, "row": index},
}


@pytest.mark.parametrize("is_copied", [False, True])
@pytest.mark.parametrize("pack", BATCHES.values(), ids=BATCHES)
def test_inputs_and_targets_are_found_by_where_they_go(path, pack, is_copied):
    data = [(torch.randn(16, 4), torch.randint(3, (16,)), torch.arange(16) + 16 * step) for step in range(4)]
    model, move = nn.Linear(4, 3), torch.clone if is_copied else lambda tensor: tensor
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    loader = DataLoader([pack(*batch) for batch in data], None, collate_fn=lambda batch: batch)
    with traintape.record(model, optimizer, path, strict=True):
        for _, (x, y, _) in zip(loader, data, strict=True):
            F.cross_entropy(model(move(x)), move(y)).backward()
            optimizer.step()
    assert means(path, "inputs") == pytest.approx([x.mean().item() for x, _, _ in data], abs=1e-6)
    assert means(path, "targets") == pytest.approx([y.double().mean().item() for _, y, _ in data])
    assert Trace(path).of("batch")["role"].is_null().all()


def test_both_inputs_of_a_siamese_network_are_inputs(path):
    model = nn.Linear(4, 3)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    data = torch.utils.data.TensorDataset(torch.randn(48, 4), torch.randn(48, 4), torch.randn(48).sign())
    with traintape.record(model, optimizer, path, strict=True):
        for left, right, same in DataLoader(data, 16):
            F.cosine_embedding_loss(model(left), model(right), same).backward()
            optimizer.step()
    assert Trace(path).of("batch")["name"].to_list() == ["inputs", "inputs", "targets"] * 3


def test_a_carried_state_is_no_part_of_the_batch(path):
    model, state = nn.GRU(4, 5), torch.zeros(1, 16, 5)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with traintape.record(model, optimizer, path, strict=True):
        for x in torch.randn(3, 6, 16, 4):
            outputs, state = model(x, state.detach())
            outputs.square().mean().backward()
            optimizer.step()
    assert Trace(path).of("batch", "inputs")["role"].to_list() == [None, None, None, "computed", None, "computed"]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stateful_loader_has_its_epochs(path, workers):
    model, data = nn.Linear(3, 1), torch.utils.data.TensorDataset(torch.randn(12, 3), torch.randn(12, 1))
    loader = StatefulDataLoader(data, 4, shuffle=True, num_workers=workers, persistent_workers=bool(workers))
    with traintape.record(model, optimizer := torch.optim.SGD(model.parameters(), 0.1), path, strict=True):
        for _ in range(3):
            for inputs, targets in loader:
                F.mse_loss(model(inputs), targets).backward()
                optimizer.step()
    loaders = [json.loads(detail)["loader"] for detail in Trace(path).of("pass")["detail"]]
    assert [(own["id"], own["epoch"]) for own in loaders] == [(0, step // 3) for step in range(9)]
    assert loaders[-1]["batches"] == 3
