"""What the loop does with gradients: stale-gradient, discarded-gradient and over-clipping."""

import torch
from torch import Tensor, nn

from zoo.case import fault, healthy
from zoo.loop import Run


def never_cleared(run: Run, since: int = 0, steps: int = 80) -> None:
    def update(loss: Tensor) -> None:
        if run.step < since:
            run.optimizer.zero_grad()
        loss.backward()
        run.optimizer.step()

    run.fit(update=update, steps=steps)


@fault("stale-gradient", "mlp cnn-sgd", "rnn mlp-sgd", quick=True)
def no_zero_grad(run: Run) -> None:
    never_cleared(run)


@fault("stale-gradient", "transformer-sgd", "cnn")
def no_zero_grad_briefly(run: Run) -> None:
    never_cleared(run, steps=10)


@fault("stale-gradient", "rnn", "transformer", onset=50)
def second_phase_has_no_zero_grad(run: Run) -> None:
    never_cleared(run, since=50, steps=100)


@fault("stale-gradient", "cnn", "transformer-sgd")
def only_the_body_is_cleared(run: Run) -> None:
    def update(loss: Tensor) -> None:
        for part in (run.model.stem, run.model.body, run.model.neck):
            part.zero_grad()
        loss.backward()
        run.optimizer.step()

    run.fit(update=update, steps=60)


@healthy("stale-gradient discarded-gradient", "mlp transformer-sgd", "cnn-sgd rnn", quick=True)
def accumulation(run: Run) -> None:
    """Ends with two batches that no step consumes."""

    def update(loss: Tensor) -> None:
        (loss / 4).backward()
        if run.step % 4 == 3:
            run.optimizer.step()
            run.optimizer.zero_grad()

    run.batch_size //= 2
    run.fit(update=update, steps=242)


@healthy("stale-gradient zero-gradient", "cnn-sgd", "transformer")
def cleared_to_zeros(run: Run) -> None:
    def update(loss: Tensor) -> None:
        loss.backward()
        run.optimizer.step()
        run.optimizer.zero_grad(set_to_none=False)

    run.fit(update=update, steps=80)


@fault("discarded-gradient", "mlp transformer-sgd", "cnn-sgd rnn", quick=True)
def cleared_within_accumulation(run: Run) -> None:
    def update(loss: Tensor) -> None:
        run.optimizer.zero_grad()
        (loss / 4).backward()
        if run.step % 4 == 3:
            run.optimizer.step()

    run.fit(update=update)


@fault("discarded-gradient", "cnn rnn-sgd", "mlp transformer-sgd")
def cleared_before_the_step(run: Run) -> None:
    def update(loss: Tensor) -> None:
        loss.backward()
        run.optimizer.zero_grad(set_to_none=run.uses_adam)
        run.optimizer.step()

    run.fit(update=update, steps=10 if run.uses_adam else 60)


@fault("discarded-gradient", "rnn", "cnn", onset=40)
def second_loss_cleared(run: Run) -> None:
    """A loss on noisy inputs joins in, ahead of the call that clears the gradients."""

    def loss(x: Tensor, y: Tensor) -> Tensor:
        if run.step >= 40:
            run.loss(x + 0.1 * torch.randn_like(x), y).backward()
        return run.loss(x, y)

    run.fit(loss=loss, steps=80)


@healthy("discarded-gradient duplicate-batch stale-gradient", "mlp", "cnn")
def line_search(run: Run) -> None:
    run.rebuild(dropout=0.0)
    x, y = run.train.take(slice(384))
    optimizer = torch.optim.LBFGS(run.model.parameters(), max_iter=3, history_size=8, line_search_fn="strong_wolfe")

    def closure() -> Tensor:
        optimizer.zero_grad()
        loss = run.loss(x, y)
        loss.backward()
        return loss

    with run.record(run.model, optimizer):
        for _ in range(20):
            optimizer.step(closure)


@fault("over-clipping", "mlp-sgd transformer-sgd", "cnn-sgd rnn-sgd", quick=True)
def clipped_before_unscaling(run: Run) -> None:
    scaler = torch.amp.GradScaler("cpu")

    def update(loss: Tensor) -> None:
        run.optimizer.zero_grad()
        scaler.scale(loss).backward()
        nn.utils.clip_grad_norm_(run.model.parameters(), 1.0)
        scaler.step(run.optimizer)
        scaler.update()

    run.fit(update=update, steps=80)


@fault("over-clipping", "cnn-sgd", "transformer-sgd")
def tiny_norm(run: Run) -> None:
    run.fit(update=run.clipped(1e-4), steps=80)


@fault("over-clipping", "rnn-sgd", "mlp-sgd")
def tiny_values(run: Run) -> None:
    def update(loss: Tensor) -> None:
        run.optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_value_(run.model.parameters(), 1e-6)
        run.optimizer.step()

    run.fit(update=update, steps=80)


@fault("over-clipping", "cnn", "mlp")
def norm_of_zero_meant_as_off(run: Run) -> None:
    run.fit(update=run.clipped(0.0), steps=40)


@healthy("over-clipping", "mlp transformer cnn-sgd", "cnn rnn mlp-sgd", quick=True)
def clipped_at_every_step(run: Run) -> None:
    """Adam does not care about the gradient's scale, and SGD is left enough of it."""
    run.fit(update=run.clipped(0.01 if run.uses_adam else 0.25))
