"""Transformers: a pretrained encoder learns which chapter of Python's manual a sentence is from."""

import random
from typing import Any

from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForSequenceClassification, AutoTokenizer, Trainer, TrainingArguments, set_seed

from libraries.data import SUBJECTS, labelled_sentences
from libraries.logs import Logs
from libraries.programs.hugging_face import ENCODER, PLAIN, evaluating, fit

HELD_OUT = 64


def train(
    logs: Logs,
    dtype: str = "float32",
    lora: dict[str, Any] | None = None,
    is_encoder_frozen: bool = False,
    is_sorted: bool = False,
    are_labels_shuffled: bool = False,
    samples: int = 240,
    **settings: Any,
) -> float:
    set_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(ENCODER)
    model = AutoModelForSequenceClassification.from_pretrained(ENCODER, num_labels=len(SUBJECTS), dtype=dtype)
    model.base_model.requires_grad_(not is_encoder_frozen)
    if lora is not None:
        model = get_peft_model(model, LoraConfig(task_type="SEQ_CLS", **lora))

    def tokenized(pairs: list[tuple[str, int]], shuffles_labels: bool = False) -> Dataset:
        texts, labels = map(list, zip(*pairs, strict=True))
        if shuffles_labels:
            random.shuffle(labels)
        return Dataset.from_dict({**tokenizer(texts, truncation=True, max_length=20), "label": labels})

    held_out, training = labelled_sentences()[:HELD_OUT], labelled_sentences()[HELD_OUT:][:samples]
    training.sort(key=lambda pair: pair[1] * is_sorted)
    trainer = Trainer(
        model,
        TrainingArguments(**PLAIN | evaluating(6) | settings),
        train_dataset=tokenized(training, are_labels_shuffled),
        eval_dataset=tokenized(held_out),
        processing_class=tokenizer,
    )
    return fit(trainer, logs)["eval_loss"]
