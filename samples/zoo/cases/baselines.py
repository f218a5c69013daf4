"""The baselines as they are, and in the ways that any run may be recorded."""

import io

import torch

from zoo.case import healthy
from zoo.loop import Run


@healthy("", "mlp mlp-sgd cnn cnn-sgd rnn rnn-sgd transformer transformer-sgd")
def baseline(run: Run) -> None:
    run.fit(steps=160)


@healthy("", "cnn transformer-sgd")
def every_tenth_step(run: Run) -> None:
    run.fit(every=10)


@healthy("optimizer-reset flat-loss bad-init", "mlp transformer-sgd", "cnn-sgd rnn")
def resumed(run: Run) -> None:
    run.pretrain(steps=120)
    file = io.BytesIO()
    torch.save((run.model.state_dict(), run.optimizer.state_dict()), file)
    weights, state = torch.load(io.BytesIO(file.getvalue()))
    run.rebuild()
    run.model.load_state_dict(weights)
    optimizer = run.make_optimizer()
    optimizer.load_state_dict(state)
    run.fit(optimizer, steps=80, run_id="resumed", start_step=120)
