"""How gradients flow through a model: vanishing-, exploding-, missing- and zero-gradient."""

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from zoo.case import fault, healthy
from zoo.layers import Apply, Recurrent, Residual
from zoo.loop import Batch, Run


@fault("vanishing-gradient", "mlp-sgd cnn-sgd", quick=True)
def deep_sigmoid(run: Run) -> None:
    run.rebuild(depth=9, act=nn.Sigmoid, norm=False)
    run.fit(steps=80)


@fault("vanishing-gradient", "mlp", "cnn")
def below_adams_epsilon(run: Run) -> None:
    """Adam makes up for small gradients until they are smaller than its epsilon."""
    run.rebuild(depth=18, act=nn.Sigmoid, norm=False)
    run.fit(run.make_optimizer(lr=1e-3), steps=50)


@fault("vanishing-gradient", "cnn-sgd", "mlp-sgd")
def deep_sigmoid_briefly(run: Run) -> None:
    run.rebuild(depth=12, act=nn.Sigmoid, norm=False)
    run.fit(steps=10)


@fault("vanishing-gradient", "rnn-sgd")
def tall_recurrent_stack(run: Run) -> None:
    run.rebuild(depth=12)
    run.fit(steps=30)


@healthy("vanishing-gradient stalled-weights lr-too-low flat-loss", "mlp-sgd cnn", "cnn-sgd transformer", quick=True)
def converged(run: Run) -> None:
    run.keep_two_classes()
    run.fit(steps=240)


@healthy("vanishing-gradient zero-gradient bad-init", "mlp-sgd transformer", "cnn rnn-sgd")
def zero_initialised_branches(run: Run) -> None:
    for _ in range(3):
        last = nn.Linear(32, run.width)
        nn.init.zeros_(last.weight)
        nn.init.zeros_(last.bias)
        run.model.neck.append(Residual(nn.Linear(run.width, 32), nn.GELU(), last))
    run.fit(run.make_optimizer(lr=run.lr / 2))


@fault("exploding-gradient", "mlp-sgd cnn mlp", "mlp-sgd cnn-sgd cnn", quick=True)
def sine_layers(run: Run) -> None:
    """Without the initialisation that they need. The rate is an ordinary one."""
    run.rebuild(depth=6, act=lambda: Apply(lambda x: (30 * x).sin()), norm=False)
    run.fit(steps=40)


@fault("exploding-gradient", "cnn-sgd", "mlp-sgd")
def deep_batch_norm_without_shortcuts(run: Run) -> None:
    """Activations keep their scale, but each layer multiplies the gradient (Yang et al., 2019)."""
    run.rebuild(depth=60, act=nn.ReLU, norm=True)
    run.fit(steps=10)


@fault("exploding-gradient", "rnn-sgd")
def chaotic_recurrence(run: Run) -> None:
    """The gradient grows with each of 96 time steps."""
    cell = nn.RNN(run.width, run.width, batch_first=True)
    nn.init.orthogonal_(cell.weight_hh_l0, gain=2.5)
    repeats = 96 // run.train.x.shape[1]
    run.model.body = nn.Sequential(
        Apply(lambda x: x.repeat_interleave(repeats, 1)), Recurrent(cell), Apply(lambda x: x[:, repeats - 1 :: repeats])
    )
    run.fit(steps=30)


@healthy("exploding-gradient loss-spike input-scale", "mlp cnn-sgd", "mlp-sgd cnn", quick=True)
def one_bad_batch_absorbed(run: Run) -> None:
    def transform(x: Tensor, y: Tensor) -> Batch:
        return (4 * x.flip(0), y) if run.step == 90 else (x, y)

    run.transform = transform
    run.fit(update=run.clipped(2.0), steps=160)


@fault("missing-gradient", "mlp transformer-sgd", "cnn-sgd rnn", quick=True)
def detached_features(run: Run) -> None:
    run.model.body.append(Apply(Tensor.detach))
    run.fit(steps=60)


@fault("missing-gradient", "rnn", "transformer")
def through_numpy(run: Run) -> None:
    run.model.body.insert(0, Apply(lambda x: torch.tensor(x.detach().numpy().clip(-5, 5), requires_grad=True)))
    run.fit(steps=10)


class Checkpointed(nn.Module):
    def __init__(self, inner: nn.Module, reentrant: bool) -> None:
        super().__init__()
        self.inner, self.reentrant = inner, reentrant

    def forward(self, x: Tensor) -> Tensor:
        return checkpoint(self.inner, x, use_reentrant=self.reentrant)


@fault("missing-gradient", "cnn", "mlp")
def reentrant_checkpoint_of_the_inputs(run: Run) -> None:
    """No input requires a gradient, so the checkpoint is never run again."""
    run.model.stem = Checkpointed(run.model.stem, reentrant=True)
    run.fit(steps=40)


@healthy("missing-gradient stalled-weights", "mlp transformer", "cnn rnn-sgd", quick=True)
def frozen_stem(run: Run) -> None:
    run.model.stem.requires_grad_(False)
    run.fit()


class Experts(nn.Module):
    """Sends each sample to one expert. The last is seldom chosen."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.router = nn.Linear(width, 5)
        self.experts = nn.ModuleList(nn.Linear(width, width) for _ in range(5))

    def forward(self, x: Tensor) -> Tensor:
        shares = self.router(x).softmax(-1)
        odds = (shares.detach() + 0.2) * torch.tensor([1, 1, 1, 1, 0.02])
        chosen = odds.multinomial(1)[:, 0] if self.training else odds.argmax(-1)
        mixed = x.clone()
        for number in chosen.unique().tolist():
            rows = chosen == number
            mixed[rows] += shares[rows, number, None] * self.experts[number](x[rows])
        return mixed


@healthy("missing-gradient zero-gradient", "mlp", "cnn")
def experts_used_now_and_then(run: Run) -> None:
    run.model.neck.append(Experts(run.width))
    run.fit()


@healthy("missing-gradient", "rnn", "transformer")
def module_never_called(run: Run) -> None:
    run.model.pooler = nn.Linear(run.width, run.width)
    run.fit(steps=80)


@fault("zero-gradient", "cnn rnn-sgd", "mlp-sgd transformer", quick=True)
def quantised_without_a_slope(run: Run) -> None:
    run.model.body.append(Apply(lambda x: (8 * x).round() / 8))
    run.fit(steps=60)


@fault("zero-gradient", "transformer", "cnn", onset=50)
def quantised_from_mid_run(run: Run) -> None:
    run.model.body.append(Apply(lambda x: (16 * x).round() / 16 if run.step >= 50 else x))
    run.fit()


@fault("zero-gradient", "mlp", "rnn")
def branch_scaled_by_zero(run: Run) -> None:
    """An adapter's alpha // rank, where alpha / rank was meant."""
    run.model.neck.append(Residual(nn.Linear(run.width, 16), nn.Linear(16, run.width), scale=8 // 16))
    run.fit(steps=60)


@healthy("zero-gradient vanishing-gradient stalled-weights", "mlp-sgd cnn", "mlp mlp-sgd", quick=True)
def bias_before_batch_norm(run: Run) -> None:
    run.rebuild(depth=5, norm=True)
    run.fit(steps=80)


@healthy("zero-gradient bad-init missing-gradient", "transformer", "rnn")
def adapter_under_a_warm_up(run: Run) -> None:
    """The first factor has no gradient until the second has left 0."""
    run.pretrain(steps=8)
    run.model.requires_grad_(False)
    down, up = nn.Linear(run.width, 8, bias=False), nn.Linear(8, run.width, bias=False)
    nn.init.zeros_(up.weight)
    run.model.body.append(Residual(down, up))
    optimizer = run.make_optimizer([down.weight, up.weight])
    run.fit(optimizer, scheduler=torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(step / 20, 1)))


@healthy("zero-gradient no-valid-targets", "transformer", "rnn")
def padded_sequences(run: Run) -> None:
    embedding = next(module for module in run.model.modules() if isinstance(module, nn.Embedding))
    embedding.padding_idx = embedding.num_embeddings
    embedding.weight = nn.Parameter(torch.cat([embedding.weight, torch.zeros(1, run.width)]).detach())
    embedding.num_embeddings += 1
    length = run.train.x.shape[1]
    padding = torch.arange(length) >= torch.randint(12, length + 1, (run.train.size, 1))
    run.train.x[padding], run.train.y[padding] = embedding.padding_idx, -100
    run.fit()
