"""How the loss moves: flat-loss, rising-loss, loss-spike and overfitting."""

import torch
from torch import Tensor

from zoo import data
from zoo.case import fault, healthy
from zoo.cases.updates import fit_by_hand
from zoo.data import Samples
from zoo.loop import Batch, Run


@fault("flat-loss", "mlp rnn-sgd", "cnn transformer-sgd", quick=True)
def labels_shuffled_apart(run: Run) -> None:
    """Once, before training, so that no input ever has two labels."""
    run.map_targets(lambda y: y[torch.randperm(len(y))])
    run.batch_size //= 2
    run.fit(run.make_optimizer(lr=run.lr / 3), steps=160)


@fault("flat-loss", "cnn rnn", "mlp transformer")
def augmentation_returns_its_noise(run: Run) -> None:
    mean, std = run.train.x.mean(), run.train.x.std()
    run.transform = lambda x, y: (mean + std * torch.randn_like(x), y)
    run.fit(steps=160)


@healthy("flat-loss overfitting", "transformer mlp-sgd", "mlp rnn", quick=True)
def long_plateau(run: Run) -> None:
    optimizer = run.make_optimizer()
    run.fit(optimizer, scheduler=torch.optim.lr_scheduler.MultiStepLR(optimizer, [120]), steps=360)


@healthy("flat-loss lr-too-low", "mlp-sgd rnn", "cnn-sgd transformer-sgd")
def ten_steps(run: Run) -> None:
    run.fit(steps=10)


@fault("rising-loss", "mlp transformer cnn-sgd", "cnn mlp rnn-sgd", quick=True)
def optimizer_maximises(run: Run) -> None:
    run.fit(run.make_optimizer(lr=run.lr / (3 if run.uses_adam else 15), maximize=True), steps=80)


@fault("rising-loss", "transformer-sgd")
def gradient_added_by_hand(run: Run) -> None:
    fit_by_hand(run, -run.lr / 3, steps=80)


@fault("rising-loss", "cnn", "rnn", onset=60)
def gradient_reversed_from_mid_run(run: Run) -> None:
    """A domain adversary's reversal is applied to the task's own gradient."""

    def loss(x: Tensor, y: Tensor) -> Tensor:
        outputs = run.model(x)
        if run.step >= 60:
            outputs.register_hook(torch.neg)
        return run.compare(outputs, y)

    run.fit(loss=loss, steps=140)


@healthy("rising-loss", "mlp", "cnn", quick=True)
def curriculum_gets_harder(run: Run) -> None:
    run.pretrain()
    spread = run.train.x.std()
    run.transform = lambda x, y: (x + run.step / 160 * spread * torch.randn_like(x), y)
    run.validate_every = None
    run.fit(steps=160)


@fault("loss-spike", "mlp-sgd cnn-sgd", "cnn-sgd transformer-sgd", onset=110, quick=True)
def sentinel_among_the_targets(run: Run) -> None:
    """One batch codes missing targets as -999, and the run never gets over it."""

    def transform(x: Tensor, y: Tensor) -> Batch:
        if run.step == 110:
            y[:2] = -999
        return x, y

    run.regress()
    run.transform = transform
    run.fit(update=run.clipped(200.0), steps=160)


@fault("loss-spike", "cnn transformer", "mlp rnn", onset=120)
def stale_checkpoint_loaded(run: Run) -> None:
    """Going back to the "best" weights, which were saved once at the start, after the rate has decayed."""
    first = {name: tensor.clone() for name, tensor in run.model.state_dict().items()}
    run.events[100] = lambda: run.set_rate(run.lr / 20)
    run.events[120] = lambda: run.model.load_state_dict(first)
    run.fit(steps=160)


@healthy("loss-spike unshuffled-data", "mlp transformer", "cnn transformer", quick=True)
def batches_of_two(run: Run) -> None:
    run.batch_size, run.validate_every = 2, 100
    run.fit(run.make_optimizer(lr=run.lr / 2), steps=300)


@healthy("loss-spike lr-too-high", "rnn", "transformer")
def warm_restarts(run: Run) -> None:
    optimizer = run.make_optimizer(lr=3 * run.lr)
    run.fit(optimizer, scheduler=torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 80), steps=240)


@fault("overfitting", "mlp cnn-sgd", "transformer", quick=True)
def few_noisy_labels_learnt_by_heart(run: Run) -> None:
    run.train = run.train.take(slice(5 * run.batch_size))
    run.train.y[::3] = torch.randint_like(run.train.y[::3], run.model.head.out_features)
    run.validate_every = 25
    run.fit(run.make_optimizer(lr=1.5 * run.lr), steps=350)


@fault("overfitting", "transformer", "rnn")
def a_page_of_text(run: Run) -> None:
    run.train, run.val, run.validate_every = run.train.take(slice(4 * run.batch_size)), run.val.take(slice(128)), 15
    run.fit(steps=270, validate=lambda: run.tape.log(val_loss=run.validate()))


@fault("overfitting", "mlp")
def a_few_patients(run: Run) -> None:
    x, y = data.diabetes()
    run.train, run.val = Samples(x, data.standardise(y)).split(held=314)
    run.regress()
    run.model.stem[0] = torch.nn.Linear(10, run.width)
    run.batch_size, run.validate_every = 32, 15
    run.fit(steps=300)


@healthy("overfitting", "cnn transformer", "cnn rnn", quick=True)
def steady_gap(run: Run) -> None:
    """The rate has decayed before the model can learn the rest by heart."""
    run.train, run.validate_every = run.train.take(slice(500)), 20
    optimizer = run.make_optimizer()
    run.fit(optimizer, scheduler=torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 240), steps=240)
