"""Faults and look-alikes that lie close to each other, beside those of the zoo."""

import contextlib
import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import traintape
from harness import alarms, digits, fit, mlp, report

IMAGES, LABELS = digits()


def draws(steps, size=32, pool=1797):
    return [(IMAGES[index], LABELS[index]) for index in torch.randint(pool, (steps, size))]


def full_batch_by_slice(model, optimizer):
    fit(model, optimizer, ((IMAGES[:400], LABELS[:400]) for _ in range(20)))


def small_full_batch_by_mask(model, optimizer):
    mask = torch.arange(len(IMAGES)) < 100
    fit(model, optimizer, ((IMAGES[mask], LABELS[mask]) for _ in range(20)))


def stuck_on_fewer_samples_than_are_held_out(model, optimizer):
    small_full_batch_by_mask(model, optimizer)
    with torch.no_grad():
        F.cross_entropy(model(IMAGES[1500:]), LABELS[1500:])


def one_mini_batch_by_slice(model, optimizer):
    fit(model, optimizer, ((IMAGES[:32], LABELS[:32]) for _ in range(20)))


def each_batch_four_times(model, optimizer):
    fit(model, optimizer, [batch for batch in draws(15) for _ in range(4)])


def adversarial_examples(model, optimizer):
    for images, labels in draws(40):
        F.cross_entropy(model(images.requires_grad_()), labels).backward()
        fit(model, optimizer, [(images.detach() + 0.02 * images.grad.sign(), labels)])


def sharpness_aware(model, optimizer):
    for images, labels in draws(40):
        optimizer.zero_grad()
        F.cross_entropy(model(images), labels).backward()
        shifts = [0.01 * parameter.grad for parameter in model.parameters()]
        for sign in (1, -1):
            for parameter, shift in zip(model.parameters(), shifts, strict=True):
                parameter.data += sign * shift
            if sign > 0:
                optimizer.zero_grad()
                F.cross_entropy(model(images), labels).backward()
        optimizer.step()


def step_forgotten(model, optimizer):
    for images, labels in draws(30):
        optimizer.zero_grad()
        F.cross_entropy(model(images), labels).backward()


def optimizer_for_each_step(model, _):
    for batch in draws(20):
        fit(model, torch.optim.Adam(model.parameters()), [batch])


def momentum_cleared(model, _):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    for _ in range(5):
        optimizer.state.clear()
        fit(model, optimizer, draws(10))


def two_trials_from_one_seed(model, _):
    first = copy.deepcopy(model.state_dict())
    for rate in (5e-3, 1e-2):
        torch.manual_seed(0)
        model.load_state_dict(first)
        fit(nn.Sequential(nn.Dropout(0.1), model), torch.optim.Adam(model.parameters(), rate), draws(60))


def rewards_of_zero_and_one(model, optimizer):
    for images, labels in draws(100, pool=200):
        outputs = model(images)
        choices = torch.distributions.Categorical(logits=outputs[:, :2])
        actions = choices.sample()
        rewards = (actions == labels % 2).float()
        optimizer.zero_grad()
        (F.mse_loss(outputs[:, 2], rewards) - (choices.log_prob(actions) * (rewards - 0.5)).mean()).backward()
        optimizer.step()


def one_batch_of_bytes(model, _):
    data = draws(130)
    data[90] = (data[90][0] * 255, data[90][1].flip(0))
    fit(model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9), data)


def softmax_before_log_softmax(model, optimizer):
    for images, labels in draws(60):
        optimizer.zero_grad()
        F.nll_loss(model(images).softmax(1).log_softmax(1), labels).backward()
        optimizer.step()


def penalty_that_crushes_the_weights(model, optimizer):
    for images, labels in draws(120):
        error, penalty = F.cross_entropy(model(images), labels), sum(own.square().sum() for own in model.parameters())
        optimizer.zero_grad()
        (error + 100 * penalty).backward()
        optimizer.step()


def giving_up_before_the_backward_pass(model, optimizer):
    fit(model, optimizer, draws(3))
    loss = model(IMAGES[:8]).log().mean()
    if not loss.isfinite():
        raise SystemExit


RUNS = {
    full_batch_by_slice: None,
    small_full_batch_by_mask: None,
    stuck_on_fewer_samples_than_are_held_out: "duplicate-batch",
    one_mini_batch_by_slice: "duplicate-batch",
    each_batch_four_times: "duplicate-batch",
    adversarial_examples: None,
    sharpness_aware: None,
    step_forgotten: "discarded-gradient",
    optimizer_for_each_step: "optimizer-reset",
    momentum_cleared: "optimizer-reset",
    two_trials_from_one_seed: None,
    rewards_of_zero_and_one: None,
    one_batch_of_bytes: "loss-spike",
    softmax_before_log_softmax: "double-softmax",
    penalty_that_crushes_the_weights: "loss-imbalance",
    giving_up_before_the_backward_pass: "non-finite",
}


def causes(*paths):
    return [finding["rule"] for finding in alarms(*paths) if finding["caused_by"] is None]


@pytest.mark.parametrize("train", RUNS)
def test_the_cause_if_any_is_named(train, path):
    torch.manual_seed(0)
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    with contextlib.suppress(SystemExit), traintape.record(model, optimizer, path, strict=True):
        train(model, optimizer)
    assert causes(path) == ([RUNS[train]] if RUNS[train] else [])


@pytest.mark.parametrize("follows_the_mode", [True, False])
def test_dropout_as_a_function_must_follow_the_mode(follows_the_mode, path):
    class Net(nn.Linear):
        def forward(self, x):
            return super().forward(F.dropout(x, 0.2, self.training) if follows_the_mode else F.dropout(x, 0.2))

    model = Net(64, 10)
    optimizer = torch.optim.Adam(model.parameters())
    with traintape.record(model, optimizer, path, strict=True):
        fit(model, optimizer, draws(3, pool=1000))
        with torch.no_grad():
            F.cross_entropy(model.eval()(IMAGES[1000:]), LABELS[1000:])
    assert causes(path) == ([] if follows_the_mode else ["train-eval-mode"])


def test_a_later_piece_replaces_the_steps_that_it_repeats(tmp_path):
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    with traintape.record(model, optimizer, tmp_path / "first.parquet", run_id="same"):
        fit(model, optimizer, draws(10))
        saved = copy.deepcopy([model.state_dict(), optimizer.state_dict()])
        fit(model, optimizer, [(IMAGES[:8] * torch.nan, LABELS[:8])])
    model.load_state_dict(saved[0]), optimizer.load_state_dict(saved[1])
    with traintape.record(model, optimizer, tmp_path / "second.parquet", run_id="same", start_step=10):
        fit(model, optimizer, draws(10))
    assert causes(tmp_path / "first.parquet") == causes(tmp_path) == ["non-finite"]
    assert all(finding["discarded"]["resumed_from"] == 10 for finding in report(tmp_path)["findings"])
    assert (report(tmp_path)["run"]["first_step"], report(tmp_path)["run"]["steps"]) == (0, 20)
