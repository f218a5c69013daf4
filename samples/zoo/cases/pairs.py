"""Two faults at once, neither of which causes the other."""

import torch
from torch import Tensor, nn

from zoo.case import fault
from zoo.cases.batches import leak, reseed
from zoo.cases.handling import never_cleared
from zoo.cases.losses import end_with
from zoo.cases.updates import renew_optimizer
from zoo.layers import Apply
from zoo.loop import Run


@fault("stale-gradient eval-leak", "cnn", "transformer")
def leak_and_no_zero_grad(run: Run) -> None:
    leak(run, 0.35)
    run.lr /= 5
    never_cleared(run, steps=120)


@fault("double-softmax train-eval-mode", "mlp", "rnn")
def softmax_and_validation_in_train_mode(run: Run) -> None:
    end_with(run, nn.Softmax(-1))
    run.fit(validate=lambda: run.evaluate(run.val))


@fault("not-in-optimizer unshuffled-data", "rnn", "cnn")
def new_head_and_sorted_classes(run: Run) -> None:
    optimizer = run.make_optimizer(lr=run.lr / 3)
    run.model.head = nn.Linear(run.width, run.model.head.out_features)
    run.train = run.train.take(run.train.y.argsort(stable=True))
    run.fit(optimizer, epoch=lambda: run.epoch(shuffle=False))


@fault("missing-gradient optimizer-reset", "transformer", "mlp")
def detached_stem_and_new_optimizers(run: Run) -> None:
    run.model.body.insert(0, Apply(Tensor.detach))
    renew_optimizer(run, every=15, steps=120)


@fault("loss-broadcast rng-replay", "mlp-sgd", "cnn-sgd")
def broadcast_and_reseeding(run: Run) -> None:
    run.regress()
    run.map_targets(torch.flatten)
    reseed(run, range(40))
    run.fit(steps=40)
