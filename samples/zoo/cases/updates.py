"""stalled-weights, not-in-optimizer, lr-too-high, lr-too-low and optimizer-reset."""

import copy

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import lr_scheduler

from zoo.case import fault, healthy
from zoo.loop import Run, forever


@fault("stalled-weights", "mlp transformer", "cnn rnn", quick=True)
def epsilon_lost_its_minus(run: Run) -> None:
    run.fit(run.make_optimizer(eps=1e8), steps=60)


@fault("stalled-weights", "cnn", "mlp")
def one_group_has_a_huge_epsilon(run: Run) -> None:
    rest = [weight for name, weight in run.model.named_parameters() if not name.startswith("body")]
    run.fit(run.make_optimizer([{"params": run.model.body.parameters(), "eps": 1e8}, {"params": rest}]), steps=80)


class OutOfPlaceSGD(torch.optim.Optimizer):
    """Binds a new tensor to the loop's variable, and leaves the parameter as it was."""

    @torch.no_grad()
    def step(self, closure: None = None) -> None:
        for group in self.param_groups:
            for weight in group["params"]:
                weight = weight - group["lr"] * weight.grad


@fault("stalled-weights", "rnn-sgd cnn-sgd", "transformer-sgd mlp-sgd")
def optimizer_works_on_copies(run: Run) -> None:
    run.fit(OutOfPlaceSGD(run.model.parameters(), {"lr": run.lr}), steps=20)


@healthy("stalled-weights lr-too-low", "mlp transformer-sgd", "cnn-sgd rnn", quick=True)
def warm_up_from_zero(run: Run) -> None:
    optimizer = run.make_optimizer()
    run.fit(optimizer, scheduler=lr_scheduler.LambdaLR(optimizer, lambda step: min(step / 80, 1)), steps=160)


@healthy("stalled-weights lr-too-low flat-loss", "cnn", "transformer")
def stopped_within_the_warm_up(run: Run) -> None:
    optimizer = run.make_optimizer()
    run.fit(optimizer, scheduler=lr_scheduler.LambdaLR(optimizer, lambda step: step / 2000), steps=30)


@fault("not-in-optimizer", "mlp cnn-sgd", "rnn transformer-sgd", quick=True)
def head_replaced_afterwards(run: Run) -> None:
    optimizer = run.make_optimizer()
    run.model.head = nn.Linear(run.width, run.model.head.out_features)
    run.fit(optimizer, steps=60)


class PlainList(nn.Module):
    def __init__(self, layers: nn.Sequential) -> None:
        super().__init__()
        self.layers = list(layers)

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = layer(x)
        return x


@fault("not-in-optimizer", "transformer rnn-sgd", "cnn rnn-sgd")
def layers_in_a_plain_list(run: Run) -> None:
    run.model.body = PlainList(run.model.body)
    run.fit(steps=60)


@fault("not-in-optimizer", "rnn", "mlp")
def model_built_again(run: Run) -> None:
    """As when a notebook's cell is run twice."""
    optimizer = run.make_optimizer()
    run.rebuild()
    run.fit(optimizer, steps=10)


@fault("not-in-optimizer", "transformer", "cnn", onset=50)
def unfrozen_but_not_added(run: Run) -> None:
    run.model.stem.requires_grad_(False)
    run.events[50] = run.model.stem.requires_grad_
    run.fit(run.make_optimizer(weight for weight in run.model.parameters() if weight.requires_grad), steps=100)


@healthy("not-in-optimizer stale-gradient discarded-gradient", "mlp cnn", "cnn transformer", quick=True)
def loss_through_a_fixed_network(run: Run) -> None:
    """A perceptual loss. Nobody froze the network, so gradients pile up in it, to no effect."""
    classes = run.model.head.out_features
    fixed = nn.Sequential(nn.Linear(classes, 32), nn.Tanh(), nn.Linear(32, 16)).eval()

    def loss(x: Tensor, y: Tensor) -> Tensor:
        logits = run.model(x)
        with torch.no_grad():
            wanted = fixed(F.one_hot(y, classes).float())
        return run.compare(logits, y) + 30 * F.mse_loss(fixed(logits.softmax(-1)), wanted)

    run.fit(loss=loss)


@healthy("not-in-optimizer label-conflict double-softmax train-eval-mode", "cnn", "rnn")
def distilled_from_a_teacher(run: Run) -> None:
    run.pretrain()
    teacher = run.model.eval()
    run.rebuild()

    def loss(x: Tensor, y: Tensor) -> Tensor:
        with torch.no_grad():
            wanted = (teacher(x) / 2).softmax(-1).flatten(0, -2)
        logits = run.model(x)
        soft = F.kl_div((logits / 2).log_softmax(-1).flatten(0, -2), wanted, reduction="batchmean")
        return 0.5 * run.compare(logits, y) + 2 * soft

    run.fit(loss=loss)


def fit_by_hand(run: Run, rate: float, steps: int) -> None:
    batches = forever(run.epoch)
    with run.record(run.model, None):
        for _ in range(steps):
            run.loss(*next(batches)).backward()
            with torch.no_grad():
                for weight in run.model.parameters():
                    weight -= rate * weight.grad
                    weight.grad = None


@healthy("not-in-optimizer discarded-gradient", "cnn-sgd transformer-sgd", "mlp-sgd rnn-sgd")
def updated_by_hand(run: Run) -> None:
    fit_by_hand(run, 4 * run.lr, steps=100)


@fault("lr-too-high", "mlp rnn transformer", "cnn rnn transformer", quick=True)
def adam_at_one(run: Run) -> None:
    run.fit(run.make_optimizer(lr=1.0), steps=80)


@fault("lr-too-high", "mlp-sgd transformer-sgd")
def sgd_a_hundred_times_too_fast(run: Run) -> None:
    run.fit(run.make_optimizer(lr=100 * run.lr), steps=80)


@fault("lr-too-high", "cnn", "mlp")
def exponent_lost_its_minus(run: Run) -> None:
    run.fit(run.make_optimizer(lr=1e3), steps=10)


@fault("lr-too-high", "mlp rnn-sgd", "rnn cnn-sgd", onset=70)
def schedule_jumps(run: Run) -> None:
    run.events[70] = lambda: run.set_rate(300 * run.lr)
    run.fit()


@healthy("lr-too-high", "cnn cnn-sgd transformer", "mlp mlp-sgd rnn", quick=True)
def large_rate_that_learns(run: Run) -> None:
    run.fit(run.make_optimizer(lr=8 * run.lr))


@healthy("lr-too-high lr-too-low", "mlp", "mlp-sgd")
def one_cycle(run: Run) -> None:
    optimizer = run.make_optimizer()
    run.fit(optimizer, scheduler=lr_scheduler.OneCycleLR(optimizer, 6 * run.lr, total_steps=160), steps=160)


@fault("lr-too-low", "mlp cnn-sgd", "transformer rnn-sgd", quick=True)
def tiny_rate(run: Run) -> None:
    run.fit(run.make_optimizer(lr=1e-7 if run.uses_adam else 1e-6))


@fault("lr-too-low", "transformer", "cnn")
def schedule_returns_the_rate(run: Run) -> None:
    """LambdaLR wants a factor, so the rate is squared."""
    optimizer = run.make_optimizer(lr=3e-4)
    run.fit(optimizer, scheduler=lr_scheduler.LambdaLR(optimizer, lambda _: 3e-4))


@fault("lr-too-low", "rnn mlp-sgd", "cnn transformer-sgd", onset=12)
def epoch_schedule_stepped_by_batch(run: Run) -> None:
    optimizer = run.make_optimizer()
    run.fit(optimizer, scheduler=lr_scheduler.StepLR(optimizer, step_size=4, gamma=0.1), steps=160)


@fault("lr-too-low", "mlp")
def too_small_for_any_dtype(run: Run) -> None:
    """The updates round away as well, but fp32 would not help."""
    run.cast(torch.bfloat16)
    run.fit(run.make_optimizer(lr=1e-8), steps=60)


@healthy("lr-too-low stalled-weights", "mlp transformer-sgd", "cnn-sgd rnn", quick=True)
def cosine_decay_to_zero(run: Run) -> None:
    optimizer = run.make_optimizer()
    run.fit(optimizer, scheduler=lr_scheduler.CosineAnnealingLR(optimizer, 160), steps=160)


@healthy("lr-too-low flat-loss", "cnn")
def fine_tuned_gently(run: Run) -> None:
    run.pretrain(steps=30)
    run.fit(run.make_optimizer(lr=run.lr / 25), steps=200)


def renew_optimizer(run: Run, every: int, steps: int) -> None:
    def renew() -> None:
        run.optimizer = run.make_optimizer()

    run.events = dict.fromkeys(range(every, steps, every), renew)
    run.fit(steps=steps)


@fault("optimizer-reset", "mlp transformer-sgd", "cnn-sgd rnn", quick=True)
def built_for_each_epoch(run: Run) -> None:
    run.batch_size *= 2
    run.train = run.train.take(slice(20 * run.batch_size))
    renew_optimizer(run, every=20, steps=120)


@fault("optimizer-reset", "cnn", "transformer")
def built_for_each_step(run: Run) -> None:
    renew_optimizer(run, every=1, steps=10)


@fault("optimizer-reset", "rnn", "mlp")
def state_loaded_from_the_start(run: Run) -> None:
    """Meant to set the rate, but the saved state is the empty one."""
    optimizer = run.make_optimizer()
    saved = copy.deepcopy(optimizer.state_dict())
    run.events = dict.fromkeys(range(15, 120, 15), lambda: optimizer.load_state_dict(saved))
    run.fit(optimizer)


@healthy("optimizer-reset", "mlp rnn", "cnn transformer", quick=True)
def adam_then_sgd(run: Run) -> None:
    def switch() -> None:
        run.optimizer = torch.optim.SGD(run.model.parameters(), run.architecture.sgd / 5, momentum=0.9)

    run.events[70] = switch
    run.fit()


@healthy("optimizer-reset not-in-optimizer missing-gradient", "cnn", "rnn")
def head_first_then_everything(run: Run) -> None:
    def unfreeze() -> None:
        run.model.requires_grad_()
        run.optimizer = run.make_optimizer()

    run.model.requires_grad_(False).head.requires_grad_()
    run.events[40] = unfreeze
    run.fit(run.make_optimizer(run.model.head.parameters()))
