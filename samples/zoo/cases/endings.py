"""crashed."""

import contextlib
import sys

from torch import Tensor

from zoo.case import fault, healthy
from zoo.loop import Batch, Run


@fault("crashed", "mlp cnn-sgd", onset=60, quick=True)
def batch_in_another_dtype(run: Run) -> None:
    def transform(x: Tensor, y: Tensor) -> Batch:
        return (x.double() if run.step == 60 else x), y

    run.transform = transform
    with contextlib.suppress(RuntimeError):
        run.fit()


@fault("crashed", "rnn transformer", onset=80)
def exit_with_a_failure(run: Run) -> None:
    run.events[80] = lambda: sys.exit("the next shard is missing")
    with contextlib.suppress(SystemExit):
        run.fit()


@healthy("crashed", "mlp", "cnn", quick=True)
def stopped_by_ctrl_c(run: Run) -> None:
    def interrupt() -> None:
        raise KeyboardInterrupt

    run.events[100] = interrupt
    with contextlib.suppress(KeyboardInterrupt):
        run.fit()
