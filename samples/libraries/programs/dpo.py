"""TRL: DistilGPT2 learns to prefer a number in words to the same number in digits."""

from typing import Any

from datasets import Dataset
from peft import LoraConfig
from transformers import set_seed
from trl import DPOConfig, DPOTrainer

from libraries.data import in_words, numbers
from libraries.logs import Logs
from libraries.programs.hugging_face import DECODER, PLAIN, evaluating, fit

HELD_OUT = 16


def train(logs: Logs, lora: dict[str, Any] | None = None, rejected: str = "digits", **settings: Any) -> float:
    set_seed(0)

    def preferences(values: list[int], column: str) -> Dataset:
        answers = {"words": [f" {in_words(value)}" for value in values], "digits": [f" {value}" for value in values]}
        prompts = [f"{value} is" for value in values]
        return Dataset.from_dict({"prompt": prompts, "chosen": answers["words"], "rejected": answers[column]})

    trainer = DPOTrainer(
        DECODER,
        args=DPOConfig(**PLAIN | evaluating(2) | {"max_steps": 32, "per_device_train_batch_size": 2} | settings),
        train_dataset=preferences(numbers(200)[HELD_OUT:], rejected),
        eval_dataset=preferences(numbers(200)[:HELD_OUT], "digits"),
        peft_config=None if lora is None else LoraConfig(task_type="CAUSAL_LM", **lora),
    )
    return fit(trainer, logs)["eval_loss"]
