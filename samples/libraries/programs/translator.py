"""Transformers: T5 learns to write numbers in words."""

from typing import Any

from datasets import Dataset
from transformers import (
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
    set_seed,
)

from libraries.data import in_words, numbers
from libraries.logs import Logs
from libraries.programs.hugging_face import PLAIN, evaluating, fit

MODEL, HELD_OUT = "google-t5/t5-small", 32


def train(logs: Logs, **settings: Any) -> float:
    set_seed(0)
    tokenizer, model = AutoTokenizer.from_pretrained(MODEL), AutoModelForSeq2SeqLM.from_pretrained(MODEL)
    sources, targets = zip(*((f"spell: {number}", in_words(number)) for number in numbers(400)), strict=True)
    pairs = Dataset.from_dict(dict(tokenizer(list(sources), text_target=list(targets))))
    trainer = Seq2SeqTrainer(
        model,
        Seq2SeqTrainingArguments(**PLAIN | evaluating(2) | {"max_steps": 40} | settings),
        DataCollatorForSeq2Seq(tokenizer, model),
        train_dataset=pairs.skip(HELD_OUT),
        eval_dataset=pairs.take(HELD_OUT),
    )
    return fit(trainer, logs)["eval_loss"]
