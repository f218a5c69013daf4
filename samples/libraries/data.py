"""Data that needs no download: scikit-learn's digits, Python's own manual, and numbers in words."""

import random
import re
from pydoc_data.topics import topics

import torch
from sklearn.datasets import load_digits
from torch import Tensor

HELD_OUT_DIGITS = 360
SMALL = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen \
seventeen eighteen nineteen"
TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
#: The chapters of the manual that make each class of sentences.
SUBJECTS = (("debugger",), ("string-methods", "formatstrings"), ("specialnames",), ("compound", "import", "execmodel"))


def digits(is_sorted: bool = False) -> tuple[tuple[Tensor, Tensor], tuple[Tensor, Tensor]]:
    """Images of 8 by 8 pixels from 0 to 1, and their labels: those for training, and those that are held out."""
    pixels, classes = load_digits(return_X_y=True)
    images, labels = torch.tensor(pixels / 16, dtype=torch.float32).view(-1, 1, 8, 8), torch.tensor(classes)
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    held_out, training = order[:HELD_OUT_DIGITS], order[HELD_OUT_DIGITS:]
    if is_sorted:
        training = training[labels[training].argsort(stable=True)]
    return (images[training], labels[training]), (images[held_out], labels[held_out])


def _sentences(chapters: tuple[str, ...]) -> list[str]:
    text = " ".join(" ".join(topics[chapter] for chapter in chapters).split())
    return list(dict.fromkeys(re.findall(r"(?<=\. )[A-Z][\w ,\"()'\u2019*-]{40,200}\.", text)))


def sentences() -> list[str]:
    found = _sentences(tuple(topics))
    random.Random(0).shuffle(found)
    return found


def labelled_sentences(of_each: int = 90) -> list[tuple[str, int]]:
    found = {text: label for label, chapters in enumerate(SUBJECTS) for text in _sentences(chapters)[:of_each]}
    return random.Random(0).sample(list(found.items()), len(found))


def text_as_bytes() -> Tensor:
    return torch.tensor(list(" ".join(sentences()).encode("ascii", "ignore")))


def in_words(number: int) -> str:
    if number < 20:
        return SMALL.split()[number]
    for size, name in ((1000, "thousand"), (100, "hundred")):
        if number >= size:
            return f"{in_words(number // size)} {name}" + (f" {in_words(number % size)}" if number % size else "")
    return TENS.split()[number // 10 - 2] + (f" {in_words(number % 10)}" if number % 10 else "")


def numbers(count: int) -> list[int]:
    return random.Random(0).sample(range(100, 10_000), count)
