"""Trains with Lightning on a number of processes, and prints its weights."""

import sys

import lightning
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

from classify import data, digest, network


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = network()

    def training_step(self, batch):
        loss = F.cross_entropy(self.net(batch[0]), batch[1])
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch):
        self.log_dict({"val_loss": F.cross_entropy(self.net(batch[0]), batch[1])})

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def train(devices, callbacks=(), epochs=2, resume=None):
    torch.manual_seed(0)
    model, quiet = Classifier(), {"enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        accelerator="cpu", devices=devices, max_epochs=epochs, callbacks=list(callbacks), log_every_n_steps=1, **quiet
    )
    trainer.fit(model, DataLoader(data(), 16, shuffle=True), DataLoader(data(32, seed=1), 16), ckpt_path=resume)
    return model


if __name__ == "__main__":
    sys.stdout.write(f"{digest(train(int(sys.argv[1])).parameters())}\n")
