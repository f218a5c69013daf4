"""Two families of four architectures, each with its data and the settings under which it trains well."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from torch import Tensor, nn

from zoo import data
from zoo.layers import Activation, Apply, CausalAttention, Net, Positions, Recurrent, Residual

LETTERS = len(data.ALPHABET)


def digit_mlp(depth: int = 3, act: Activation = nn.ReLU, norm: bool = False, dropout: float = 0.1) -> Net:
    def layer() -> nn.Module:
        return nn.Sequential(nn.Linear(64, 64), *[nn.BatchNorm1d(64)] * norm, act())

    return Net(layer(), [layer() for _ in range(depth - 1)], [nn.Dropout(dropout)], nn.Linear(64, 10))


def digit_cnn(depth: int = 2, act: Activation = nn.ReLU, norm: bool = True, dropout: float = 0.1) -> Net:
    def layer(inputs: int, stride: int = 1) -> nn.Module:
        return nn.Sequential(nn.Conv2d(inputs, 8, 3, stride, padding=1), *[nn.BatchNorm2d(8)] * norm, act())

    body = [layer(8, stride=2 if index == 0 else 1) for index in range(depth - 1)]
    return Net(layer(1), body, [nn.Flatten(), nn.Dropout(dropout)], nn.Linear(8 * 4 * 4, 10))


def row_gru(depth: int = 1, dropout: float = 0.1) -> Net:
    body = [Recurrent(nn.GRU(32, 32, batch_first=True)) for _ in range(depth)]
    return Net(nn.Linear(8, 32), [*body], [Apply(lambda x: x[:, -1]), nn.Dropout(dropout)], nn.Linear(32, 10))


def character_gpt(depth: int = 1, act: Activation = nn.GELU, dropout: float = 0.1) -> Net:
    body: list[nn.Module] = []
    for _ in range(depth):
        body.append(Residual(nn.LayerNorm(32), CausalAttention(32, heads=2)))
        body.append(Residual(nn.LayerNorm(32), nn.Linear(32, 64), act(), nn.Linear(64, 32)))
    stem = nn.Sequential(nn.Embedding(LETTERS, 32), Positions(16, 32))
    return Net(stem, body, [nn.LayerNorm(32), nn.Dropout(dropout)], nn.Linear(32, LETTERS))


def regression_mlp(depth: int = 4, act: Activation = nn.SiLU, norm: bool = True, dropout: float = 0.05) -> Net:
    def layer(inputs: int) -> nn.Module:
        return nn.Sequential(nn.Linear(inputs, 40), *[nn.BatchNorm1d(40)] * norm, act())

    return Net(layer(10), [layer(40) for _ in range(depth - 1)], [nn.Dropout(dropout)], nn.Linear(40, 1))


def tone_cnn(depth: int = 3, act: Activation = nn.LeakyReLU, norm: bool = True, dropout: float = 0.2) -> Net:
    def layer(inputs: int, stride: int = 1) -> nn.Module:
        return nn.Sequential(nn.Conv1d(inputs, 16, 5, stride, padding=2), *[nn.GroupNorm(2, 16)] * norm, act())

    body = [layer(16, stride=2 if index == 0 else 1) for index in range(depth - 1)]
    return Net(layer(2), body, [nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Dropout(dropout)], nn.Linear(16, 6))


def character_lstm(depth: int = 1, dropout: float = 0.2) -> Net:
    body = [Recurrent(nn.LSTM(48, 48, batch_first=True)) for _ in range(depth)]
    return Net(nn.Embedding(LETTERS, 48), [*body], [nn.Dropout(dropout)], nn.Linear(48, LETTERS))


def patch_transformer(depth: int = 2, dropout: float = 0.05) -> Net:
    def patches(x: Tensor) -> Tensor:
        return x.flatten(2).mT  # (batch, 4, 24)

    stem = nn.Sequential(nn.Conv2d(1, 24, 4, stride=4), Apply(patches), Positions(4, 24))
    body = [nn.TransformerEncoderLayer(24, 3, 48, dropout, batch_first=True) for _ in range(depth)]
    return Net(stem, [*body], [Apply(lambda x: x.mean(1)), nn.Dropout(dropout)], nn.Linear(24, 10))


@dataclass(frozen=True)
class Architecture:
    build: Callable[..., Net]
    samples: Callable[[], data.Samples]
    batch_size: int
    adam: float
    sgd: float
    sliced: bool = False  # Batches are cut by hand, without a DataLoader.


FAMILIES = {
    "tuning": {
        "mlp": Architecture(digit_mlp, partial(data.digits, 64), 32, adam=3e-3, sgd=0.08),
        "cnn": Architecture(digit_cnn, partial(data.digits, 1, 8, 8), 32, adam=3e-3, sgd=0.02),
        "rnn": Architecture(row_gru, partial(data.digits, 8, 8), 32, adam=8e-3, sgd=0.15, sliced=True),
        "transformer": Architecture(character_gpt, partial(data.characters, 16), 16, adam=4e-3, sgd=0.1),
    },
    "held-out": {
        "mlp": Architecture(regression_mlp, data.friedman, 64, adam=2e-3, sgd=0.01, sliced=True),
        "cnn": Architecture(tone_cnn, data.tones, 24, adam=5e-3, sgd=0.04),
        "rnn": Architecture(character_lstm, partial(data.characters, 24), 12, adam=6e-3, sgd=0.4),
        "transformer": Architecture(patch_transformer, partial(data.digits, 1, 8, 8), 28, adam=4e-3, sgd=0.03),
    },
}
