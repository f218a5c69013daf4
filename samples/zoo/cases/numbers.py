"""non-finite, lost-updates and skipped-steps."""

import contextlib
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp import GradScaler

from zoo.case import fault, healthy
from zoo.layers import Apply, SpeltOutAttention, root_of_positive
from zoo.loop import Batch, Run


@fault("non-finite", "mlp cnn-sgd", onset=50, quick=True)
def missing_value_in_a_batch(run: Run) -> None:
    def transform(x: Tensor, y: Tensor) -> Batch:
        if run.step == 50:
            x.view(-1)[3] = torch.nan
        return x, y

    run.transform = transform
    run.fit(steps=60)


@fault("non-finite", "rnn transformer-sgd")
def root_at_zero(run: Run) -> None:
    run.model.body.append(Apply(root_of_positive))
    run.fit(steps=10)


@fault("non-finite", "transformer", "rnn")
def mask_hides_a_whole_row(run: Run) -> None:
    run.model.body.append(SpeltOutAttention(run.width, diagonal=0))
    run.fit(steps=10)


@fault("non-finite", "mlp", "transformer")
def adam_in_half_precision(run: Run) -> None:
    """Adam's epsilon is 0 in fp16, and so are the squares of small gradients."""
    run.cast(torch.float16)
    run.fit(steps=10)


@fault("non-finite", "cnn", "transformer-sgd", onset=45)
def logarithm_of_logits(run: Run) -> None:
    """An entropy bonus is switched on, and the loop gives up before that step's backward pass."""

    def loss(x: Tensor, y: Tensor) -> Tensor:
        logits = run.model(x)
        total = run.compare(logits, y)
        if run.step >= 45:
            total = total + 0.01 * (logits.softmax(-1) * logits.log()).sum(-1).mean()
        if not total.isfinite():
            raise FloatingPointError("the loss is not finite")
        return total

    with contextlib.suppress(FloatingPointError):
        run.fit(loss=loss)


@healthy("non-finite saturated-units", "transformer rnn", quick=True)
def infinite_mask(run: Run) -> None:
    run.model.body.append(SpeltOutAttention(run.width))
    run.fit(steps=80)


@healthy("non-finite", "cnn", "mlp")
def missing_inputs_filled_in(run: Run) -> None:
    run.map_inputs(lambda x: x.masked_fill(torch.rand_like(x) < 0.03, torch.nan))
    run.model.stem = nn.Sequential(Apply(torch.nan_to_num), run.model.stem)
    run.fit()


@healthy("non-finite no-valid-targets", "mlp", "cnn")
def missing_targets_left_out(run: Run) -> None:
    def loss(x: Tensor, y: Tensor) -> Tensor:
        known = ~y.isnan()
        return run.compare(run.model(x)[known], y[known])

    run.regress()
    run.train.y[::7] = torch.nan
    run.fit(loss=loss)


@fault("lost-updates", "mlp transformer", quick=True)
def adam_in_bfloat16(run: Run) -> None:
    """The same rate learns in fp32."""
    run.cast(torch.bfloat16)
    run.fit(run.make_optimizer(lr=1.5e-4), steps=100)


@fault("lost-updates", "cnn-sgd", "rnn-sgd")
def sgd_in_bfloat16(run: Run) -> None:
    run.cast(torch.bfloat16)
    run.fit(torch.optim.SGD(run.model.parameters(), lr=run.lr / 12), steps=60)


@fault("lost-updates", "transformer")
def norms_in_bfloat16(run: Run) -> None:
    run.cast(torch.bfloat16)
    run.fit(run.make_optimizer(lr=1e-3), steps=60)


@healthy("lost-updates not-in-optimizer stale-gradient", "mlp", quick=True)
def master_weights(run: Run) -> None:
    masters = [weight.detach().clone().requires_grad_() for weight in run.model.parameters()]
    run.cast(torch.bfloat16)
    pairs = list(zip(run.model.parameters(), masters, strict=True))

    def update(loss: Tensor) -> None:
        run.model.zero_grad()
        loss.backward()
        for weight, master in pairs:
            master.grad = weight.grad.float()
        run.optimizer.step()
        with torch.no_grad():
            for weight, master in pairs:
                weight.copy_(master)

    run.fit(run.make_optimizer(masters, lr=3e-4), update=update, steps=160)


@healthy("lost-updates", "transformer", "mlp-sgd")
def bfloat16_autocast(run: Run) -> None:
    run.fit(loss=torch.autocast("cpu", torch.bfloat16)(run.loss), steps=60)


def fit_scaled(run: Run, steps: int, renew_every: int | None = None, **settings: Any) -> None:
    scaler = GradScaler("cpu", **settings)

    def update(loss: Tensor) -> None:
        nonlocal scaler
        if renew_every and run.step % renew_every == 0:
            scaler = GradScaler("cpu", **settings)
        run.optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(run.optimizer)
        scaler.update()

    run.fit(loss=torch.autocast("cpu", torch.float16)(run.loss), update=update, steps=steps)


@fault("skipped-steps", "mlp transformer-sgd", "mlp-sgd transformer", quick=True)
def scale_grows_at_every_step(run: Run) -> None:
    fit_scaled(run, steps=60, growth_interval=1)


@fault("skipped-steps", "cnn")
def new_scaler_calibrates_again(run: Run) -> None:
    fit_scaled(run, steps=60, renew_every=12, init_scale=2.0**24)


@fault("skipped-steps", "mlp-sgd", "mlp", onset=30)
def scale_collapses(run: Run) -> None:
    """The loss stays finite and the scaler shields the weights, but no scale is small enough."""
    run.model.neck.append(Apply(lambda x: x + 0.01 * root_of_positive(x) if run.step >= 30 else x))
    fit_scaled(run, steps=70)


@healthy("skipped-steps non-finite discarded-gradient", "mlp transformer", quick=True)
def scaler_calibrates(run: Run) -> None:
    fit_scaled(run, steps=80, init_scale=2.0**23)


@healthy("skipped-steps non-finite discarded-gradient", "mlp-sgd", "mlp")
def scaler_skips_after_growth(run: Run) -> None:
    fit_scaled(run, steps=160, init_scale=2.0**18, growth_interval=25)
