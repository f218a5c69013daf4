"""Transformers and PEFT: DistilGPT2 goes on learning from Python's manual."""

from typing import Any

from datasets import Dataset
from peft import get_peft_config, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainingArguments,
    set_seed,
)

from libraries.data import sentences
from libraries.logs import Logs
from libraries.programs.hugging_face import DECODER, PLAIN, evaluating, fit

LENGTH, HELD_OUT = 18, 24


def train(logs: Logs, adapter: dict[str, Any] | None = None, length: int = LENGTH, **settings: Any) -> float:
    set_seed(0)
    tokenizer, model = AutoTokenizer.from_pretrained(DECODER), AutoModelForCausalLM.from_pretrained(DECODER)
    tokenizer.pad_token = tokenizer.eos_token
    if adapter is not None:
        model = get_peft_model(model, get_peft_config({"peft_type": "LORA", "task_type": "CAUSAL_LM"} | adapter))

    def tokenized(texts: list[str], length: int) -> Dataset:
        return Dataset.from_dict(dict(tokenizer(texts, truncation=True, max_length=length)))

    trainer = Trainer(
        model,
        TrainingArguments(**PLAIN | evaluating(2) | {"max_steps": 40, "per_device_train_batch_size": 4} | settings),
        DataCollatorForLanguageModeling(tokenizer, mlm=False),
        train_dataset=tokenized(sentences()[HELD_OUT:], length),
        eval_dataset=tokenized(sentences()[:HELD_OUT], LENGTH),
    )
    return fit(trainer, logs)["eval_loss"]
