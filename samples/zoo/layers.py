"""The parts that the architectures and the cases build from."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Activation = Callable[[], nn.Module]


class Net(nn.Module):
    """Every architecture has these four parts, so that one change fits them all."""

    def __init__(self, stem: nn.Module, body: list[nn.Module], neck: list[nn.Module], head: nn.Linear) -> None:
        super().__init__()
        self.stem, self.body, self.neck, self.head = stem, nn.Sequential(*body), nn.Sequential(*neck), head

    def features(self, x: Tensor) -> Tensor:
        return self.neck(self.body(self.stem(x)))  # (batch, width), or (batch, time, width) for text

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.features(x))


class Apply(nn.Module):
    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x)


class Residual(nn.Module):
    def __init__(self, *layers: nn.Module, scale: float = 1.0) -> None:
        super().__init__()
        self.branch, self.scale = nn.Sequential(*layers), scale

    def forward(self, x: Tensor) -> Tensor:
        return x + self.scale * self.branch(x)


class Recurrent(nn.Module):
    def __init__(self, cell: nn.RNNBase) -> None:
        super().__init__()
        self.cell = cell

    def forward(self, x: Tensor) -> Tensor:
        return self.cell(x)[0]


class Positions(nn.Module):
    def __init__(self, length: int, width: int) -> None:
        super().__init__()
        self.table = nn.Parameter(0.2 * torch.randn(length, width))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.table


class CausalAttention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.qkv, self.out = heads, nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)  # (batch, heads, time, -1)
        return self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))


class SpeltOutAttention(nn.Module):
    """Causal attention as tutorials write it, with its mask and its softmax in plain sight."""

    def __init__(self, width: int, diagonal: int = 1, gain: float = 1.0) -> None:
        super().__init__()
        self.gain = gain / width**0.5
        self.query, self.key = nn.Linear(width, width), nn.Linear(width, width)
        self.mask = Apply(lambda scores: scores + torch.full_like(scores, -torch.inf).triu(diagonal))
        self.softmax = nn.Softmax(-1)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.softmax(self.mask(self.gain * self.query(x) @ self.key(x).mT)) @ x


def root_of_positive(x: Tensor) -> Tensor:
    """Finite everywhere, but its slope at 0 is not."""
    return (x * (x > 0)).sqrt()
