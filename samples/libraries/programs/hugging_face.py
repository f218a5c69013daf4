"""What the scripts that are built on Hugging Face's Trainer share."""

from typing import Any

from transformers import Trainer

from libraries.logs import Logs

ENCODER, DECODER = "sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilgpt2"
#: They change where it runs and what it prints and saves, and nothing of the training.
PLAIN = {
    "output_dir": "output",
    "use_cpu": True,
    "bf16": False,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
    "logging_steps": 1,
    "logging_nan_inf_filter": False,
}


def evaluating(times: int) -> dict[str, Any]:
    return {"eval_strategy": "steps", "eval_steps": 1 / times, "per_device_eval_batch_size": 32}


def fit(trainer: Trainer, logs: Logs) -> dict[str, float]:
    """Trains, and returns the metrics of the last evaluation."""
    trainer.train()
    metrics: dict[str, float] = {}
    for entry in trainer.state.log_history:
        if "eval_loss" in entry:
            logs.evaluation_losses.append(entry["eval_loss"])
            metrics = entry
        elif "loss" in entry:
            step = entry["step"] - 1
            logs.loss.append((step, entry["loss"]))
            logs.gradient_norm.append((step, entry["grad_norm"]))
            logs.learning_rate.append((step, entry["learning_rate"]))
            logs.rewards += [entry["reward"]] if "reward" in entry else []
    return metrics
