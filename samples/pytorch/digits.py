"""Trains a small classifier on handwritten digits, healthy unless --fault breaks it.

The data is the set that scikit-learn ships, by E. Alpaydin and C. Kaynak (UCI Machine Learning Repository).
"""

import argparse
import contextlib
import itertools
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import traintape

# Each is named after the rule that should find it.
FAULTS = {
    "non-finite": "from step 60 on, a layer takes the square root of activations that can be 0",
    "vanishing-gradient": "twelve sigmoid layers under plain SGD",
    "exploding-gradient": "five sine layers, without the initialisation that they need",
    "missing-gradient": "the features are detached before the head",
    "zero-gradient": "the features are rounded, and rounding has no slope",
    "stalled-weights": "Adam's epsilon is 1e8 where 1e-8 was meant",
    "lr-too-high": "Adam at a rate of 1",
    "lr-too-low": "Adam at a rate of 1e-7",
    "flat-loss": "the model is given noise in place of the images",
    "rising-loss": "the optimizer maximises",
    "loss-imbalance": "the reconstruction error is summed, not averaged, and weighted by 100",
    "duplicate-batch": "the loader is started anew for each batch, with the same seed",
}
WIDTH = 64


class Compress(nn.Module):
    """Drops small activations and damps large ones. Without `epsilon`, its slope at 0 is infinite."""

    epsilon = 1e-2

    def forward(self, x: Tensor) -> Tensor:
        return (x * (x > 0.05) + self.epsilon).sqrt()


class Sine(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return (30 * x).sin()


class Net(nn.Module):
    def __init__(self, fault: str | None) -> None:
        super().__init__()
        self.fault = fault
        kinds = {"vanishing-gradient": (nn.Sigmoid, 12), "exploding-gradient": (Sine, 5)}
        activation, depth = kinds.get(fault or "", (nn.ReLU, 3))
        self.encoder = nn.Sequential(
            *(layer for _ in range(depth) for layer in (nn.Linear(WIDTH, WIDTH), activation()))
        )
        self.compress = Compress() if fault == "non-finite" else nn.Identity()
        self.head = nn.Linear(WIDTH, 10)
        self.decoder = nn.Linear(WIDTH, 64)

    def forward(self, images: Tensor, labels: Tensor) -> dict[str, Tensor]:
        features = self.compress(self.encoder(images))  # (batch, WIDTH)
        if self.fault == "missing-gradient":
            features = features.detach()
        if self.fault == "zero-gradient":
            features = features.round()
        logits, drawn = self.head(features), self.decoder(features)
        pixels = (
            100 * F.mse_loss(drawn, images, reduction="sum")
            if self.fault == "loss-imbalance"
            else F.mse_loss(drawn, images)
        )
        return {"class": F.cross_entropy(logits, labels), "pixels": pixels}


def make_optimizer(model: nn.Module, fault: str | None) -> torch.optim.Optimizer:
    if fault in ("vanishing-gradient", "exploding-gradient"):
        return torch.optim.SGD(model.parameters(), lr=0.05)
    return torch.optim.Adam(
        model.parameters(),
        lr={"lr-too-high": 1.0, "lr-too-low": 1e-7}.get(fault or "", 2e-3),
        eps=1e8 if fault == "stalled-weights" else 1e-8,
        maximize=fault == "rising-loss",
    )


def batches(fault: str | None) -> Iterator[tuple[Tensor, Tensor]]:
    pixels, digits = load_digits(return_X_y=True)
    images, labels = torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(digits)
    generator = torch.Generator().manual_seed(torch.initial_seed())
    loader = DataLoader(TensorDataset(images, labels), batch_size=32, shuffle=True, generator=generator)
    while True:
        if fault == "flat-loss":
            images.uniform_()
        if fault == "duplicate-batch":
            generator.manual_seed(0)
            yield next(iter(loader))
        else:
            yield from loader


def train(fault: str | None = None, output: str | None = "trace.parquet", steps: int = 300, seed: int = 0) -> nn.Module:
    torch.manual_seed(seed)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = Net(fault).to(device)
    optimizer = make_optimizer(model, fault)
    with traintape.record(model, optimizer, output) if output else contextlib.nullcontext():
        for step, (images, labels) in enumerate(itertools.islice(batches(fault), steps)):
            if fault == "non-finite" and step == 60:
                model.compress.epsilon = 0.0
            losses = model(images.to(device), labels.to(device))
            optimizer.zero_grad()
            sum(losses.values()).backward()
            optimizer.step()
    return model


if __name__ == "__main__":
    listing = "faults:\n" + "\n".join(f"  {name:20}{what}" for name, what in FAULTS.items())
    parser = argparse.ArgumentParser(description=__doc__, epilog=listing, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--fault", choices=FAULTS, metavar="FAULT", help="what to break")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("-o", "--output", default="trace.parquet", help="where to write the trace")
    train(**vars(parser.parse_args()))
