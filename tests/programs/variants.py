"""One small training run, with a switch for each way in which a second run may differ from it."""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import traintape

CHANGE_AT = 7


class Net(nn.Module):
    def __init__(self, width, activation):
        super().__init__()
        self.body = nn.Sequential(
            nn.Linear(64, width), nn.BatchNorm1d(width), activation(), nn.Linear(width, 32), nn.ReLU()
        )
        self.drop = nn.Dropout(0.1)
        self.head = nn.Linear(32, 10)
        self.between = lambda features: features

    def forward(self, images):
        return self.head(self.drop(self.between(self.body(images))))


def split_in_two(layer):
    """The same sums in another order, as other hardware would take them."""
    half = layer.in_features // 2
    layer.forward = lambda x: (
        F.linear(x[:, half:], layer.weight[:, half:], layer.bias) + F.linear(x[:, :half], layer.weight[:, :half])
    )


def train(
    path,
    steps=24,
    weight_seed=0,
    data_seed=0,
    width=48,
    activation=nn.ReLU,
    optimizer=lambda parameters: torch.optim.AdamW(parameters, 3e-3),
    prepare=lambda model: None,
    change=lambda model, optimizer: None,
    batch=lambda images, labels: (images, labels),
    loss=F.cross_entropy,
    wrap=lambda model: model,
    **options,
):
    """From step `CHANGE_AT` on, `change` has been called, and `batch` and `loss` apply."""
    pixels, digits = load_digits(return_X_y=True)
    data = TensorDataset(torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(digits))
    step = 0

    def collate(samples):
        plain = torch.utils.data.default_collate(samples)
        return batch(*plain) if step >= CHANGE_AT else plain

    shuffling = torch.Generator().manual_seed(data_seed)
    loader = DataLoader(data, 32, shuffle=True, generator=shuffling, collate_fn=collate, drop_last=True)
    torch.manual_seed(weight_seed)
    model = Net(width, activation)
    prepare(model)
    wrapped, stepper = wrap(model), optimizer(model.parameters())
    with traintape.record(wrapped, stepper, path, strict=True, **options):
        while step < steps:
            for images, labels in loader:
                if step == CHANGE_AT:
                    change(model, stepper)
                stepper.zero_grad()
                (loss if step >= CHANGE_AT else F.cross_entropy)(wrapped(images), labels).backward()
                stepper.step()
                step += 1
                if step == steps:
                    break
    return path
