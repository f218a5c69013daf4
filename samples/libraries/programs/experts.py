"""Transformers: a small mixture of experts learns the letters of Python's manual from scratch."""

from typing import Any

import torch
from datasets import Dataset
from transformers import AutoConfig, AutoModelForCausalLM, Trainer, TrainingArguments, set_seed

from libraries.data import text_as_bytes
from libraries.logs import Logs
from libraries.programs.hugging_face import PLAIN, evaluating, fit

LENGTH, HELD_OUT = 48, 32
SMALL = {
    "vocab_size": 128,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "output_router_logits": True,
}


def train(logs: Logs, kind: str = "mixtral", config: dict[str, Any] | None = None, **settings: Any) -> float:
    set_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **SMALL | (config or {})))
    blocks = text_as_bytes().unfold(0, LENGTH, LENGTH)
    texts = Dataset.from_dict({"input_ids": blocks.tolist(), "labels": blocks.tolist()})
    trainer = Trainer(
        model,
        TrainingArguments(**PLAIN | evaluating(5) | {"max_steps": 150, "learning_rate": 3e-3} | settings),
        train_dataset=texts.skip(HELD_OUT),
        eval_dataset=texts.take(HELD_OUT),
    )
    fit(trainer, logs)
    with torch.no_grad():
        return float(model.eval()(blocks[:HELD_OUT], labels=blocks[:HELD_OUT], output_router_logits=False).loss)
