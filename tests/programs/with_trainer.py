"""Trains a tiny GPT-2 with Hugging Face's Trainer, and prints its weights."""

import torch
from transformers import GPT2Config, GPT2LMHeadModel, PrinterCallback, Trainer, TrainingArguments

from classify import digest


def train(callbacks=(), resume=None, **changes):
    torch.manual_seed(0)
    model = GPT2LMHeadModel(GPT2Config(vocab_size=50, n_positions=12, n_embd=16, n_layer=1, n_head=2))
    samples = [{"input_ids": ids, "labels": ids} for ids in torch.randint(50, (40, 12))]
    settings = {
        "per_device_train_batch_size": 4,
        "gradient_accumulation_steps": 2,
        "max_steps": 4,
        "logging_steps": 1,
        "eval_strategy": "steps",
        "eval_steps": 2,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
        "use_cpu": True,
    }
    arguments = TrainingArguments(**settings | changes)
    trainer = Trainer(
        model, arguments, train_dataset=samples[:32], eval_dataset=samples[32:], callbacks=list(callbacks)
    )
    trainer.remove_callback(PrinterCallback)
    trainer.train(resume)
    return model


if __name__ == "__main__":
    print(digest(train().parameters()))
