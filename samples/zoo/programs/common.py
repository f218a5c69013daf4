"""What several of the programs do alike."""

import itertools
from collections.abc import Iterator

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, TensorDataset

from zoo.data import Samples
from zoo.layers import Activation
from zoo.loop import Batch, forever


def batches(samples: Samples, size: int, steps: int) -> Iterator[Batch]:
    loader = DataLoader(TensorDataset(*samples), size, shuffle=True, drop_last=True)
    return itertools.islice(forever(lambda: loader), steps)


def descend(optimizer: Optimizer, loss: Tensor) -> None:
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def mlp(*widths: int, act: Activation = nn.ReLU) -> nn.Sequential:
    layers = [layer for pair in itertools.pairwise(widths) for layer in (nn.Linear(*pair), act())]
    return nn.Sequential(*layers[:-1])
