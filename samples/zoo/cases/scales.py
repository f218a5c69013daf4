"""Numbers on another scale than they should have: target-range, target-scale, eval-shift and batch-norm-mismatch."""

import torch
import torch.nn.functional as F
from torch import nn

from zoo.case import fault, healthy
from zoo.data import Samples
from zoo.loop import Run


def fit_binary(run: Run, low: float, high: float) -> None:
    middle = run.train.y.median()
    run.map_targets(lambda y: torch.where(y > middle, high, low).view(-1, 1), outputs=1)
    run.use_loss(F.binary_cross_entropy_with_logits)
    run.fit(steps=80)


@fault("target-range", "mlp cnn-sgd", "cnn transformer-sgd", quick=True)
def labels_of_minus_one_and_one(run: Run) -> None:
    fit_binary(run, -1.0, 1.0)


@fault("target-range", "rnn", "mlp")
def labels_of_0_and_255(run: Run) -> None:
    fit_binary(run, 0.0, 255.0)


@healthy("target-range", "mlp", "cnn", quick=True)
def smoothed_binary_labels(run: Run) -> None:
    fit_binary(run, 0.05, 0.95)


@fault("target-scale", "mlp cnn-sgd", "mlp-sgd transformer", quick=True)
def prices_as_they_are(run: Run) -> None:
    run.regress()
    run.map_targets(lambda y: 50_000 * y + 200_000)
    run.fit(steps=80)


@healthy("target-scale", "mlp", "mlp", quick=True)
def large_targets_that_are_learned(run: Run) -> None:
    run.regress()
    run.map_targets(lambda y: 60 * y)
    run.fit(run.make_optimizer(lr=1e-2), steps=240)


@fault("eval-shift", "mlp cnn-sgd", "mlp transformer", quick=True)
def only_training_is_standardised(run: Run) -> None:
    run.map_inputs(lambda x: 0.5 + 0.1 * (x - x.mean()) / x.std())
    run.train = Samples(10 * (run.train.x - 0.5), run.train.y)
    run.fit()


@healthy("eval-shift", "mlp", "cnn", quick=True)
def strong_noise_in_training(run: Run) -> None:
    run.transform = lambda x, y: (x + 1.6 * x.std() * torch.randn_like(x), y)
    run.fit(steps=160)


def batch_norms(run: Run) -> list[nn.BatchNorm1d | nn.BatchNorm2d]:
    run.rebuild(norm=True)
    return [layer for layer in run.model.modules() if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d)]


@fault("batch-norm-mismatch", "cnn mlp-sgd", "mlp mlp-sgd", quick=True)
def statistics_that_never_move(run: Run) -> None:
    for layer in batch_norms(run):
        layer.momentum = 0.0
    run.fit()


@healthy("batch-norm-mismatch", "cnn", "mlp", quick=True)
def statistics_that_move_slowly(run: Run) -> None:
    for layer in batch_norms(run):
        layer.momentum = 0.04
    run.fit(steps=160)
