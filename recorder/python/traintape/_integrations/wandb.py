"""Weights & Biases."""

from traintape._integrations import Integration, LogMethod, register

# `wandb.log` is bound to a run's `log` when the run starts, which may be before the recording. So the inner
# method is wrapped.
register(Integration(log_methods=[LogMethod("wandb.sdk.wandb_run", "Run._log", ("data",))]))
