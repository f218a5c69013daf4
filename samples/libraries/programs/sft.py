"""TRL: DistilGPT2 learns from prompts and completions to write numbers in words."""

from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import set_seed
from trl import SFTConfig, SFTTrainer

from libraries.data import in_words, numbers
from libraries.logs import Logs
from libraries.programs.hugging_face import DECODER, PLAIN, evaluating, fit

HELD_OUT = 24


def train(logs: Logs, lora: dict[str, Any] | None = None, **settings: Any) -> float:
    set_seed(0)
    rows = [{"prompt": f"{number} in words is", "completion": f" {in_words(number)}"} for number in numbers(400)]
    trainer = SFTTrainer(
        DECODER,
        SFTConfig(**PLAIN | evaluating(2) | {"max_steps": 40, "per_device_train_batch_size": 4} | settings),
        train_dataset=Dataset.from_list(rows[HELD_OUT:]),
        eval_dataset=Dataset.from_list(rows[:HELD_OUT]),
        peft_config=None if lora is None else LoraConfig(task_type="CAUSAL_LM", **lora),
    )
    fit(trainer, logs)

    # The trainer's own evaluation shares any mistake in its settings.
    texts = [row["prompt"] + row["completion"] for row in rows[:HELD_OUT]]
    batch = trainer.processing_class(texts, padding=True, return_tensors="pt")
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    labels[:, :5] = -100
    with torch.no_grad():
        return float(trainer.model.eval()(**batch, labels=labels).loss)
