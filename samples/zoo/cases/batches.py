"""Which samples arrive, and when: duplicate-batch, unshuffled-data, eval-leak, input-scale and rng-replay."""

from collections.abc import Iterator

import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from zoo import data
from zoo.case import fault, healthy
from zoo.cases.flow import Checkpointed
from zoo.data import Samples
from zoo.loop import Batch, Run, forever


@fault("duplicate-batch", "mlp transformer-sgd", "cnn-sgd rnn", quick=True)
def iterator_made_for_each_batch(run: Run) -> None:
    loader = run.loader()
    run.fit(epoch=lambda: (next(iter(loader)) for _ in loader.batch_sampler), steps=60 if run.uses_adam else 10)


@fault("duplicate-batch", "rnn", "mlp", onset=20)
def offset_stops_advancing(run: Run) -> None:
    def epoch() -> Iterator[Batch]:
        yield run.train.take(torch.arange(run.batch_size) + min(run.step, 20) * run.batch_size)

    run.fit(epoch=epoch, steps=80)


class Stream(IterableDataset[Batch]):
    """Knows nothing of workers: each gets a copy of the generator, and so draws the same samples."""

    def __init__(self, samples: Samples, shuffle: bool) -> None:
        self.samples, self.shuffle = samples, shuffle
        self.generator = torch.Generator().manual_seed(torch.initial_seed())

    def __iter__(self) -> Iterator[Batch]:
        size = self.samples.size
        order = torch.randint(size, (size,), generator=self.generator).tolist() if self.shuffle else range(size)
        return ((self.samples.x[index], self.samples.y[index]) for index in order)


@fault("duplicate-batch", "cnn", "transformer")
def workers_share_a_stream(run: Run) -> None:
    run.fit(epoch=lambda: DataLoader(Stream(run.train, shuffle=False), run.batch_size, num_workers=2), steps=60)


@fault("duplicate-batch", "transformer", "cnn")
def workers_share_a_seed(run: Run) -> None:
    run.fit(epoch=lambda: DataLoader(Stream(run.train, shuffle=True), run.batch_size, num_workers=2), steps=60)


@healthy("duplicate-batch unshuffled-data", "mlp rnn", "cnn mlp", quick=True)
def short_epochs_in_a_fixed_order(run: Run) -> None:
    run.batch_size = 96
    run.train = run.train.take(slice(8 * 96))
    run.fit(epoch=lambda: run.epoch(shuffle=False), steps=80)


@healthy("duplicate-batch discarded-gradient", "mlp-sgd", "cnn-sgd")
def sharpness_aware(run: Run) -> None:
    """Two passes over each batch: the first one's gradient only finds where to take the second (Foret et al., 2021)."""
    weights, batches, optimizer = list(run.model.parameters()), forever(run.epoch), run.make_optimizer()
    with run.record(run.model, optimizer):
        for _ in range(100):
            x, y = next(batches)
            slopes = torch.autograd.grad(run.loss(x, y), weights)
            reach = 0.05 / nn.utils.get_total_norm(slopes)
            for weight, slope in zip(weights, slopes, strict=True):
                weight.data += reach * slope
            optimizer.zero_grad()
            run.loss(x, y).backward()
            for weight, slope in zip(weights, slopes, strict=True):
                weight.data -= reach * slope
            optimizer.step()


@healthy("duplicate-batch discarded-gradient stale-gradient", "cnn", "rnn")
def two_optimizers_in_turn(run: Run) -> None:
    rest = [weight for name, weight in run.model.named_parameters() if not name.startswith("head")]
    optimizers = [run.make_optimizer(rest), run.make_optimizer(run.model.head.parameters())]
    batches = forever(run.epoch)
    with run.record(run.model, optimizers):
        for _ in range(70):
            x, y = next(batches)
            for run.optimizer in optimizers:
                run.update(run.loss(x, y))


@healthy("duplicate-batch", "mlp")
def full_batch(run: Run) -> None:
    batch = run.train.take(slice(768))
    run.fit(epoch=lambda: [batch], steps=80)


@fault("unshuffled-data", "mlp cnn-sgd rnn", "cnn transformer-sgd", quick=True)
def sorted_by_class(run: Run) -> None:
    run.train = run.train.take(run.train.y.argsort(stable=True))
    run.fit(run.make_optimizer(lr=run.lr / 3), epoch=lambda: run.epoch(shuffle=False))


@fault("unshuffled-data", "cnn", "transformer")
def shuffle_buffer_too_small(run: Run) -> None:
    by_class = run.train.take(run.train.y.argsort(stable=True))

    def epoch() -> Iterator[Batch]:
        run.train = by_class.take((torch.arange(by_class.size) + 32 * torch.rand(by_class.size)).argsort())
        yield from run.epoch(shuffle=False)

    run.fit(epoch=epoch)


@healthy("unshuffled-data duplicate-batch", "cnn transformer", "transformer rnn", quick=True)
def fixed_order_well_mixed(run: Run) -> None:
    run.fit(epoch=lambda: run.epoch(shuffle=False))


def leak(run: Run, share: float) -> None:
    run.train = run.train.take(slice(1200)).join(run.val.take(slice(int(share * run.val.size))))


@fault("eval-leak", "mlp transformer rnn", "cnn rnn mlp-sgd", quick=True)
def splits_overlap(run: Run) -> None:
    leak(run, 0.35)
    run.fit()


@fault("eval-leak", "cnn-sgd", "transformer")
def oversampled_before_the_split(run: Run) -> None:
    run.train, run.val = run.train.join(run.train.take(run.train.y < 4)).split(held=256)
    run.fit()


def validate_with(run: Run, *parts: Samples) -> None:
    run.model.eval()
    for samples in parts:
        run.evaluate(samples)
    run.model.train()


@healthy("eval-leak", "mlp", "cnn", quick=True)
def training_set_evaluated_too(run: Run) -> None:
    run.fit(validate=lambda: validate_with(run, run.train, run.val))


@healthy("eval-leak", "cnn", "transformer")
def sample_of_the_training_set_evaluated(run: Run) -> None:
    run.fit(validate=lambda: validate_with(run, run.train.take(slice(200))))


@healthy("eval-leak", "rnn", "mlp")
def splits_without_loaders(run: Run) -> None:
    """Nothing says where the sample of the training set ends and the validation set begins."""
    run.fit(validate=lambda: validate_with(run, run.train.take(torch.randperm(run.train.size)[:256]), run.val))


def drop_norms(run: Run) -> None:
    """A norm layer right after the first one would make up for the inputs' scale."""
    if any(isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d | nn.GroupNorm) for layer in run.model.stem.modules()):
        run.rebuild(norm=False)


@fault("input-scale", "mlp rnn cnn-sgd", "transformer cnn mlp-sgd", quick=True)
def not_divided_by_255(run: Run) -> None:
    drop_norms(run)
    run.map_inputs(lambda x: 255 * x)
    run.fit(steps=60)


@fault("input-scale", "mlp-sgd", "cnn-sgd")
def in_the_wrong_unit(run: Run) -> None:
    drop_norms(run)
    run.map_inputs(lambda x: 1e-5 * x)
    run.fit(steps=80)


@fault("input-scale", "rnn", "transformer")
def far_from_zero(run: Run) -> None:
    run.map_inputs(lambda x: x + 1000)
    run.fit(steps=10)


@fault("input-scale", "mlp")
def raw_measurements(run: Run) -> None:
    run.rebuild(norm=False)
    run.train, run.val = data.breast_cancer().split(held=120)
    run.model.stem[0], run.model.head = nn.Linear(30, run.width), nn.Linear(run.width, 2)
    run.use_loss(nn.functional.cross_entropy)
    run.fit(steps=60)


@fault("input-scale", "cnn", onset=60)
def later_shards_are_raw(run: Run) -> None:
    drop_norms(run)
    run.transform = lambda x, y: (255 * x if run.step >= 60 else x, y)
    run.fit(steps=100)


@healthy("input-scale", "mlp cnn", quick=True)
def normalises_first(run: Run) -> None:
    run.map_inputs(lambda x: 255 * x + 500)
    norms = {2: nn.LayerNorm, 3: nn.BatchNorm1d, 4: nn.BatchNorm2d}
    norm = norms[run.train.x.dim()](run.train.x.shape[1])
    run.model.stem = nn.Sequential(norm, run.model.stem)
    run.validate_every = 80  # By when the running mean has come all the way.
    run.fit(steps=160)


def reseed(run: Run, steps: range) -> None:
    seed = torch.initial_seed()
    run.events = dict.fromkeys(steps, lambda: torch.manual_seed(seed))


@fault("rng-replay", "mlp transformer-sgd", "cnn-sgd rnn", quick=True)
def seeded_at_every_step(run: Run) -> None:
    """Dropout drops the same units each time."""
    reseed(run, range(40))
    run.fit(steps=40 if run.uses_adam else 10)


@fault("rng-replay", "cnn", "mlp")
def seeded_for_each_epoch(run: Run) -> None:
    reseed(run, range(0, 160, run.train.size // run.batch_size))
    run.fit(steps=160)


@fault("rng-replay", "rnn", "transformer")
def validation_sets_the_seed(run: Run) -> None:
    def validate() -> None:
        torch.manual_seed(0)
        run.validate()

    run.validate_every = 20
    run.fit(validate=validate)


@healthy("rng-replay", "mlp", "cnn", quick=True)
def generator_restored_after_validation(run: Run) -> None:
    def validate() -> None:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            run.validate()

    run.validate_every = 20
    run.fit(validate=validate)


@healthy("rng-replay duplicate-batch missing-gradient", "transformer mlp-sgd", "transformer rnn-sgd")
def recomputed_with_dropout(run: Run) -> None:
    run.model.body = Checkpointed(nn.Sequential(*run.model.body, nn.Dropout(0.1)), reentrant=not run.uses_adam)
    run.fit(steps=80)


@healthy("rng-replay", "rnn", "mlp")
def generator_never_used(run: Run) -> None:
    run.rebuild(dropout=0.0)
    reseed(run, range(0, 120, 30))
    run.fit(epoch=lambda: run.epoch(shuffle=False))
