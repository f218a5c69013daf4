"""PyTorch Geometric: each digit is a graph of its inked pixels, and a network learns its class or its amount of ink."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, mse_loss
from torch_geometric import nn, seed_everything
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader

from libraries.data import digits
from libraries.logs import Logs

EPOCHS = 4


def _graph(image: Tensor, label: Tensor, regresses: bool) -> Data:
    places = (image[0] > 0.3).nonzero()
    features = torch.cat([torch.nn.functional.one_hot(places, 8).flatten(1), image[0][tuple(places.T)][:, None]], 1)
    edges = (torch.cdist(places.float(), places.float()) < 1.5).nonzero().T
    return Data(features, edges, y=((image.sum() - 19.5) / 2 if regresses else label).view(1))


class Net(torch.nn.Module):
    def __init__(self, outputs: int) -> None:
        super().__init__()
        self.gin = nn.GIN(17, 32, 2, norm="batch_norm")
        self.head = nn.MLP([32, 32, outputs], dropout=0.1)

    def forward(self, batch: Any) -> Tensor:
        return self.head(nn.global_add_pool(self.gin(batch.x, batch.edge_index), batch.batch))


def train(logs: Logs, regresses: bool = False, squeezes: bool = True, is_sorted: bool = False) -> float:
    seed_everything(0)
    training, held_out = (
        [_graph(*pair, regresses) for pair in zip(*split, strict=True)] for split in digits(is_sorted)
    )
    loader, model = DataLoader(training, 32, shuffle=not is_sorted), Net(1 if regresses else 10)
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    criterion = mse_loss if regresses else cross_entropy
    for _ in range(EPOCHS):
        model.train()
        for batch in loader:
            optimizer.zero_grad()
            loss = criterion(model(batch).squeeze(1) if squeezes else model(batch), batch.y)
            loss.backward()
            optimizer.step()
            logs.loss.append((len(logs.loss), loss.item()))
        model.eval()
        with torch.no_grad():
            total = sum(criterion(model(own).squeeze(1), own.y).item() * len(own) for own in DataLoader(held_out, 128))
        logs.evaluation_losses.append(total / len(held_out))
    return logs.evaluation_losses[-1]
