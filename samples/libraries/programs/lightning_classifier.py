"""Lightning: a convolutional network classifies digits."""

import csv
from pathlib import Path
from typing import Any

import lightning
import torch
from lightning.pytorch.callbacks import WeightAveraging
from lightning.pytorch.callbacks.stochastic_weight_avg import StochasticWeightAveraging
from lightning.pytorch.loggers import CSVLogger
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset
from torchdata.stateful_dataloader import StatefulDataLoader

from libraries.data import digits
from libraries.logs import Logs


class Classifier(lightning.LightningModule):
    def __init__(self, optimizer: str, learning_rate: float, decays_every: str | None) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.features = nn.Sequential(
            nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 32, 3, 2), nn.ReLU()
        )
        self.head = nn.Sequential(nn.Flatten(), nn.Dropout(0.1), nn.Linear(288, 10))

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.features(images))

    def training_step(self, batch: list[Tensor]) -> Tensor:
        loss = nn.functional.cross_entropy(self(batch[0]), batch[1])
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch: list[Tensor]) -> None:
        self.log("val_loss", nn.functional.cross_entropy(self(batch[0]), batch[1]))

    def configure_optimizers(self) -> Any:
        optimizer = getattr(torch.optim, self.hparams["optimizer"])(self.parameters(), self.hparams["learning_rate"])
        if (interval := self.hparams["decays_every"]) is None:
            return optimizer
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": interval}}


def train(
    logs: Logs,
    optimizer: str = "Adam",
    learning_rate: float = 2e-3,
    decays_every: str | None = None,
    averaging: str | None = None,
    is_sorted: bool = False,
    is_stateful: bool = False,
    **settings: Any,
) -> float:
    lightning.seed_everything(0)
    model, (training, held_out) = Classifier(optimizer, learning_rate, decays_every), digits(is_sorted)
    callbacks = {"swa": [StochasticWeightAveraging(1e-3, 0.5, 1)], "mean": [WeightAveraging()], None: []}[averaging]
    plain = {"accelerator": "cpu", "enable_checkpointing": False, "enable_progress_bar": False, "log_every_n_steps": 1}
    trainer = lightning.Trainer(logger=CSVLogger("."), callbacks=callbacks, **plain | {"max_epochs": 5} | settings)
    loader = (StatefulDataLoader if is_stateful else DataLoader)(TensorDataset(*training), 32, shuffle=not is_sorted)
    trainer.fit(model, loader, DataLoader(TensorDataset(*held_out), 128))

    with Path(trainer.loggers[0].log_dir or ".", "metrics.csv").open() as file:
        rows = list(csv.DictReader(file))
    logs.evaluation_losses += [float(row["val_loss"]) for row in rows if row["val_loss"]]
    if trainer.accumulate_grad_batches == 1:  # Otherwise it logs only the last batch of each step.
        losses = [(int(row["step"]), float(row["train_loss"])) for row in rows if row["train_loss"]]
        logs.loss += losses[:-1] if averaging == "swa" else losses  # SWA's last epoch only updates batch norm.
    return logs.evaluation_losses[-1]
