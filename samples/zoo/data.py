"""Data that packages ship or that is simulated, as new tensors on each call.

Through scikit-learn: the digits are by E. Alpaydin and C. Kaynak, and the breast cancer measurements by W. Wolberg,
N. Street and O. Mangasarian (both UCI Machine Learning Repository); the diabetes study is from B. Efron, T. Hastie,
I. Johnstone and R. Tibshirani. The text is Python's reference manual, by the Python Software Foundation.
"""

import functools
import math
import re
from collections import Counter
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
from sklearn import datasets
from torch import Tensor

ALPHABET = " abcdefghijklmnopqrstuvwxyz.,"


class Samples(NamedTuple):
    x: Tensor
    y: Tensor

    @property
    def size(self) -> int:
        return len(self.x)

    def take(self, index: Tensor | slice) -> "Samples":
        return Samples(self.x[index], self.y[index])

    def join(self, other: "Samples") -> "Samples":
        return Samples(torch.cat([self.x, other.x]), torch.cat([self.y, other.y]))

    def split(self, held: int) -> tuple["Samples", "Samples"]:
        """Shuffles, and holds some samples out for validation."""
        order = torch.randperm(self.size)
        return self.take(order[held:]), self.take(order[:held])


def standardise(x: Tensor) -> Tensor:
    return (x - x.mean(0)) / x.std(0)


def digits(*shape: int) -> Samples:
    """1,797 images of 64 pixels from 0 to 1, each in this shape."""
    x, y = _shipped("digits")
    return Samples(x.view(-1, *shape) / 16, y.long())


def diabetes() -> Samples:
    """442 patients, and their disease's progress a year on, from 25 to 346."""
    x, y = _shipped("diabetes")
    return Samples(standardise(x), y[:, None].clone())


def breast_cancer() -> Samples:
    """569 tumours, with 30 measurements in their own units: from thousandths to thousands."""
    x, y = _shipped("breast_cancer")
    return Samples(x.clone(), y.long())


def friedman() -> Samples:
    """J. Friedman's first regression problem (1991): five of ten inputs matter."""
    x = torch.rand(2304, 10)
    a, b, c, d, e = x.T[:5]
    y = 10 * (math.pi * a * b).sin() + 20 * (c - 0.5) ** 2 + 10 * d + 5 * e + torch.randn(len(x))
    return Samples(standardise(x), standardise(y[:, None]))


def tones() -> Samples:
    """Noisy two-channel recordings of one of six pitches, at any phase and loudness."""
    y = torch.randint(6, (1456,))
    angle = torch.linspace(0, 2 * math.pi, 32) * (2 * y + 2)[:, None, None] + 2 * math.pi * torch.rand(len(y), 2, 1)
    x = (0.5 + torch.rand(len(y), 1, 1)) * angle.sin()  # (samples, 2, 32)
    return Samples(x + 0.7 * torch.randn_like(x), y)


@functools.cache
def english() -> str:
    # Topics quote each other, which would put the same paragraph on both sides of a split.
    paragraphs = dict.fromkeys(" ".join(part.split()) for key in sorted(topics) for part in topics[key].split("\n\n"))
    return " ".join(paragraph for paragraph in paragraphs if len(paragraph) > 200)


def characters(length: int) -> Samples:
    """Windows of text, and the same windows one character on."""
    text = " ".join(re.sub(f"[^{ALPHABET}]", " ", english()[:90_000].lower()).split())
    return _windows([ALPHABET.index(character) for character in text], length)


def words(length: int, vocabulary: int) -> Samples:
    """The same for words, numbered by frequency from 1; the rarest share the number 0."""
    text = re.findall(r"[a-z]+|[.,]", english().lower())
    numbers = {word: number for number, (word, _) in enumerate(Counter(text).most_common(vocabulary - 1), 1)}
    return _windows([numbers.get(word, 0) for word in text], length)


def _windows(tokens: list[int], length: int) -> Samples:
    # Keyed by input, so that a phrase that recurs is neither a leak nor a conflict.
    starts = range(0, len(tokens) - length, length)
    unique = {tuple(tokens[start : start + length]): tokens[start + 1 : start + length + 1] for start in starts}
    return Samples(torch.tensor(list(unique)), torch.tensor(list(unique.values())))


@functools.cache
def _shipped(name: str) -> Samples:
    x, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    return Samples(torch.tensor(x, dtype=torch.float32), torch.tensor(y, dtype=torch.float32))
