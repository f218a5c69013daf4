"""The one ordinary training loop, of which most cases change a small part."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW, Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, TensorDataset, default_collate

from zoo.data import Samples
from zoo.families import FAMILIES

# `traintape.record`, with its path already bound.
Record = Callable[..., AbstractContextManager[Any]]
Batch = tuple[Tensor, Tensor]

LOSS_MODULES: dict[Callable[..., Tensor], Callable[..., nn.Module]] = {
    F.cross_entropy: nn.CrossEntropyLoss,
    F.nll_loss: nn.NLLLoss,
    F.mse_loss: nn.MSELoss,
    F.smooth_l1_loss: nn.SmoothL1Loss,
    F.binary_cross_entropy: nn.BCELoss,
    F.binary_cross_entropy_with_logits: nn.BCEWithLogitsLoss,
}


class Run:
    """A healthy baseline. A case alters its attributes, and hands `fit` the parts of the loop that it replaces."""

    def __init__(self, record: Record, family: str, architecture: str, optimizer: str) -> None:
        self.record, self.family, self.uses_adam = record, family, optimizer == "adam"
        self.architecture = FAMILIES[family][architecture]
        self.train, self.val = self.architecture.samples().split(held=256)
        self.model = self.architecture.build()
        self.batch_size = self.architecture.batch_size
        self.lr = self.architecture.adam if self.uses_adam else self.architecture.sgd
        self.use_loss(F.mse_loss if self.train.y.is_floating_point() else F.cross_entropy)
        self.transform: Callable[[Tensor, Tensor], Batch] = lambda x, y: (x, y)  # Of training batches only.
        self.validate_every: int | None = 40
        self.step = 0
        self.events: dict[int, Callable[[], object]] = {}  # What happens just before a step.

    def fit(
        self,
        optimizer: Optimizer | None = None,
        *,
        steps: int = 120,
        epoch: Callable[[], Iterable[Batch]] | None = None,
        loss: Callable[[Tensor, Tensor], Tensor] | None = None,
        update: Callable[[Tensor], object] | None = None,
        validate: Callable[[], object] | None = None,
        scheduler: LRScheduler | None = None,
        **options: Any,
    ) -> None:
        self.optimizer = optimizer or self.make_optimizer()
        batches = forever(epoch or self.epoch)
        with self.record(self.model, self.optimizer, **options) as self.tape:
            for self.step in range(steps):
                if self.step in self.events:
                    self.events[self.step]()
                (update or self.update)((loss or self.loss)(*next(batches)))
                if scheduler:
                    scheduler.step()
                if self.validate_every and (self.step + 1) % self.validate_every == 0:
                    (validate or self.validate)()

    # The loop's parts.

    def epoch(self, shuffle: bool = True) -> Iterable[Batch]:
        if not self.architecture.sliced:
            return self.loader(shuffle=shuffle)
        order = torch.randperm(self.train.size) if shuffle else torch.arange(self.train.size)
        whole = order[: len(order) - len(order) % self.batch_size]
        return (self.transform(*self.train.take(index)) for index in whole.split(self.batch_size))

    def loss(self, x: Tensor, y: Tensor) -> Tensor:
        return self.compare(self.model(x), y)

    def update(self, loss: Tensor) -> None:
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()

    def validate(self) -> float:
        self.model.eval()
        loss = self.evaluate(self.val)
        self.model.train()
        return loss

    @torch.no_grad()
    def evaluate(self, samples: Samples) -> float:
        if self.architecture.sliced:
            return self.loss(*samples).item()
        return sum(self.loss(x, y).item() * len(x) for x, y in DataLoader(TensorDataset(*samples), 128)) / samples.size

    def compare(self, outputs: Tensor, y: Tensor) -> Tensor:
        if outputs.dim() == 3:
            outputs, y = outputs.flatten(0, 1), y.flatten()
        return self.criterion(outputs.float(), y)

    def loader(self, **settings: Any) -> DataLoader[Any]:
        def collate(samples: list[Batch]) -> Batch:
            return self.transform(*default_collate(samples))

        return DataLoader(TensorDataset(*self.train), self.batch_size, collate_fn=collate, drop_last=True, **settings)

    def make_optimizer(self, parameters: Iterable[Any] | None = None, **settings: Any) -> Optimizer:
        parameters = self.model.parameters() if parameters is None else parameters
        tuning = self.family == "tuning"
        if self.uses_adam:
            return (Adam if tuning else AdamW)(parameters, **{"lr": self.lr, **settings})
        return SGD(parameters, **{"lr": self.lr, "momentum": 0.9, "nesterov": not tuning, **settings})

    # Changes that many cases share.

    @property
    def width(self) -> int:
        return self.model.head.in_features

    def rebuild(self, **shape: Any) -> None:
        self.model = self.architecture.build(**shape)

    def use_loss(self, function: Callable[..., Tensor], **settings: Any) -> None:
        """One family calls its losses as functions, and the other as modules."""
        as_function = self.family == "tuning"
        self.criterion = partial(function, **settings) if as_function else LOSS_MODULES[function](**settings)

    def map_inputs(self, function: Callable[[Tensor], Tensor]) -> None:
        self.train, self.val = (Samples(function(x), y) for x, y in (self.train, self.val))

    def map_targets(self, function: Callable[[Tensor], Tensor], outputs: int | None = None) -> None:
        self.train, self.val = (Samples(x, function(y)) for x, y in (self.train, self.val))
        if outputs:
            self.model.head = nn.Linear(self.width, outputs)

    def regress(self) -> None:
        """Turns a classifier's task into predicting the class's number, standardised, as (batch, 1)."""
        mean, std = self.train.y.float().mean(), self.train.y.float().std()
        self.map_targets(lambda y: (y.view(-1, 1) - mean) / std, outputs=1)
        self.use_loss(F.mse_loss)
        self.lr /= 1 if self.uses_adam else 4

    def keep_two_classes(self) -> None:
        """Two that are easy to tell apart. Too few samples are left to validate with."""
        self.train, self.validate_every = self.train.take((self.train.y == 0) | (self.train.y == 4)), None

    def cast(self, dtype: torch.dtype) -> None:
        self.model.to(dtype)
        self.map_inputs(lambda x: x.to(dtype) if x.is_floating_point() else x)

    def set_rate(self, lr: float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = lr

    def clipped(self, max_norm: float) -> Callable[[Tensor], None]:
        def update(loss: Tensor) -> None:
            self.optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(self.model.parameters(), max_norm)
            self.optimizer.step()

        return update

    def pretrain(self, steps: int = 100) -> None:
        """Trains before the recording begins."""
        self.optimizer, batches = self.make_optimizer(), forever(self.epoch)
        for _ in range(steps):
            self.update(self.loss(*next(batches)))
        self.model.zero_grad()


def forever(epoch: Callable[[], Iterable[Any]]) -> Iterator[Any]:
    while True:
        yield from epoch()
