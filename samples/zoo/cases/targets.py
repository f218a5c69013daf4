"""What the labels say: label-conflict, no-valid-targets and class-imbalance."""

import copy
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from zoo.case import fault, healthy
from zoo.data import Samples
from zoo.loop import Batch, Run

IGNORED = -100


@fault("label-conflict", "mlp rnn-sgd", "mlp-sgd cnn", quick=True)
def only_inputs_are_shuffled(run: Run) -> None:
    def epoch() -> Iterator[Batch]:
        run.train = Samples(run.train.x[torch.randperm(run.train.size)], run.train.y)
        yield from run.epoch(shuffle=False)

    run.fit(epoch=epoch, steps=140)


@fault("label-conflict", "cnn", "transformer")
def two_sources_number_classes_differently(run: Run) -> None:
    x, y = run.train.take(slice(600))
    run.train = Samples(x, y).join(Samples(x, (y + 1) % run.model.head.out_features))
    run.fit()


@fault("label-conflict", "mlp-sgd", "cnn-sgd", onset=100)
def classes_renumbered_in_mid_run(run: Run) -> None:
    run.events[100] = lambda: run.train.y.add_(1).remainder_(run.model.head.out_features)
    run.fit(steps=160)


@healthy("label-conflict", "mlp", "cnn", quick=True)
def annotators_disagree_on_a_few(run: Run) -> None:
    x, y = run.train.take(slice(20))
    run.train = run.train.join(Samples(x, (y + 1) % run.model.head.out_features))
    run.fit(steps=160)


@healthy("label-conflict", "cnn", "transformer")
def mixup(run: Run) -> None:
    def loss(x: Tensor, y: Tensor) -> Tensor:
        share, other = torch.distributions.Beta(0.2, 0.2).sample(), torch.randperm(len(x))
        logits = run.model(share * x + (1 - share) * x[other])
        return share * run.compare(logits, y) + (1 - share) * run.compare(logits, y[other])

    run.fit(loss=loss, steps=160)


@healthy("label-conflict", "rnn", "cnn")
def mixup_with_soft_targets(run: Run) -> None:
    def transform(x: Tensor, y: Tensor) -> Batch:
        share, soft = torch.distributions.Beta(0.2, 0.2).sample(), F.one_hot(y, run.model.head.out_features)
        return share * x + (1 - share) * x.flip(0), share * soft + (1 - share) * soft.flip(0)

    run.transform = transform
    run.fit(steps=160)


@healthy("label-conflict not-in-optimizer train-eval-mode", "mlp", "transformer")
def labels_from_a_moving_teacher(run: Run) -> None:
    """Self-training: the same input's label changes as the teacher, an average of the student, does."""
    run.pretrain(steps=60)
    teacher = copy.deepcopy(run.model).eval().requires_grad_(False)

    def loss(x: Tensor, y: Tensor) -> Tensor:
        with torch.no_grad():
            for average, weight in zip(teacher.parameters(), run.model.parameters(), strict=True):
                average.lerp_(weight, 0.1)
            wanted = teacher(x).softmax(-1)
        logits = run.model(x)
        return run.compare(logits, wanted) + run.compare(logits[::2], y[::2])

    run.fit(run.make_optimizer(lr=run.lr / 2), loss=loss)


@fault("no-valid-targets", "transformer mlp-sgd", "rnn cnn-sgd", quick=True)
def every_target_ignored(run: Run) -> None:
    """As when truncation leaves only the prompt. The mean over no targets is NaN."""
    run.train.y.fill_(IGNORED)
    run.fit(steps=10)


@fault("no-valid-targets", "cnn", "transformer", onset=50)
def unlabelled_shard(run: Run) -> None:
    run.transform = lambda x, y: (x, y.fill_(IGNORED) if 50 <= run.step < 75 else y)
    run.fit(steps=100)


@fault("no-valid-targets", "transformer", "rnn-sgd")
def long_prompts_and_a_guarded_mean(run: Run) -> None:
    """Many batches have no target left, and their loss is a quiet 0."""

    def loss(x: Tensor, y: Tensor) -> Tensor:
        return total(run.model(x).flatten(0, 1), y.flatten()) / (y != IGNORED).sum().clamp(min=1)

    mean = run.criterion
    run.use_loss(F.cross_entropy, reduction="sum")
    total, run.criterion, run.batch_size = run.criterion, mean, 4
    run.train.y[torch.rand(run.train.size) < 0.8] = IGNORED
    run.fit(loss=loss)


@healthy("no-valid-targets", "transformer mlp", "rnn cnn", quick=True)
def most_targets_ignored(run: Run) -> None:
    def transform(x: Tensor, y: Tensor) -> Batch:
        hidden = torch.rand(y.shape) < 0.8
        hidden.view(-1)[:2] = False
        return x, y.masked_fill(hidden, IGNORED)

    run.transform = transform
    run.fit()


def rare_events(y: Tensor) -> Tensor:
    """Three samples in a hundred. The inputs tell a little about which, but not enough to move the loss."""
    return torch.rand(len(y)) < 0.02 + 0.02 * (y.flatten() > y.median())


@fault("class-imbalance", "mlp cnn-sgd", "cnn transformer-sgd", quick=True)
def one_class_in_almost_every_sample(run: Run) -> None:
    run.map_targets(lambda y: rare_events(y) * torch.randint(1, 3, (len(y),)), outputs=3)
    run.fit(run.make_optimizer(lr=run.lr / 2))


@fault("class-imbalance", "rnn", "mlp-sgd")
def rare_positives(run: Run) -> None:
    run.map_targets(lambda y: rare_events(y).float()[:, None], outputs=1)
    run.use_loss(F.binary_cross_entropy_with_logits)
    run.fit(steps=160)


@healthy("class-imbalance unshuffled-data", "cnn mlp", "transformer", quick=True)
def skewed_but_learnt(run: Run) -> None:
    """One sample in twenty or fewer is positive, and they are easy to tell."""
    run.train = run.train.take((run.train.y != 0) | (torch.rand(run.train.size) < 0.3))
    run.map_targets(lambda y: (y == 0).long(), outputs=2)
    run.validate_every = None  # The held samples have too few positives.
    run.lr /= 3  # At the usual rate, a transformer may lose the rare class again.
    run.fit(steps=200)
