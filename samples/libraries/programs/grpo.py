"""TRL: a small Llama learns from a reward to answer with the words for digits."""

from typing import Any

import torch
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, set_seed
from trl import GRPOConfig, GRPOTrainer

from libraries.data import SMALL, TENS, in_words, numbers
from libraries.logs import Logs
from libraries.programs.hugging_face import PLAIN, fit

WORDS = ["<pad>", "<end>", "hundred", "thousand", *SMALL.split(), *TENS.split()]
DIGITS = SMALL.split()[:10]


def digit_words(completions: list[str], **_: Any) -> list[float]:
    return [sum(word in DIGITS for word in completion.split()) / 8 for completion in completions]


def tagged_answer(completions: list[str], **_: Any) -> list[float]:
    return [float("<answer>" in completion) for completion in completions]


def train(logs: Logs, rewards: tuple[str, ...] = ("digit_words",), **settings: Any) -> float:
    set_seed(0)
    vocabulary = Tokenizer(models.WordLevel({word: at for at, word in enumerate(WORDS)}, "<pad>"))
    vocabulary.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=vocabulary, pad_token="<pad>", eos_token="<end>")
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(WORDS), pad_token_id=0, eos_token_id=1, **sizes))
    model.save_pretrained("model")
    usual = {"max_steps": 60, "learning_rate": 1e-3, "per_device_train_batch_size": 16, "max_completion_length": 8}
    functions = {function.__name__: function for function in (digit_words, tagged_answer)}
    trainer = GRPOTrainer(
        "model",
        [functions[name] for name in rewards],
        GRPOConfig(**PLAIN | usual | settings),
        Dataset.from_dict({"prompt": [in_words(number) for number in numbers(200)]}),
        processing_class=tokenizer,
    )
    fit(trainer, logs)
    with torch.no_grad():
        logits = trainer.model.eval()(**tokenizer(["ninety nine"], return_tensors="pt")).logits[0, -1]
    return 1 - float(logits.softmax(0)[tokenizer.convert_tokens_to_ids(DIGITS)].sum())
