"""PyTorch Geometric: one graph links each digit to those most like it, and a network learns its nodes or its edges."""

from typing import Any

import torch
from torch.nn.functional import cross_entropy
from torch_geometric import nn, seed_everything
from torch_geometric.data import Data
from torch_geometric.transforms import RandomLinkSplit, RandomNodeSplit, ToUndirected

from libraries.data import digits
from libraries.logs import Logs

EPOCHS, NEIGHBOURS = 100, 4


def _graph() -> Data:
    (images, labels), _ = digits()
    features = images.flatten(1)
    nearest = torch.cdist(features, features).topk(NEIGHBOURS + 1, largest=False).indices[:, 1:]
    edges = torch.stack([torch.arange(len(features)).repeat_interleave(NEIGHBOURS), nearest.flatten()])
    return ToUndirected()(Data(features, edges, y=labels))


def _predict_links(logs: Logs, encoder: torch.nn.Module, learning_rate: float) -> float:
    training, held_out, _ = RandomLinkSplit(is_undirected=True, split_labels=True)(_graph())
    model = nn.GAE(encoder)
    optimizer = torch.optim.Adam(model.parameters(), learning_rate)
    for epoch in range(EPOCHS):
        model.train()
        optimizer.zero_grad()
        loss = model.recon_loss(model.encode(training.x, training.edge_index), training.pos_edge_label_index)
        loss.backward()
        optimizer.step()
        logs.loss.append((epoch, loss.item()))
    model.eval()
    with torch.no_grad():
        codes = model.encode(held_out.x, held_out.edge_index)
    return float(1 - model.test(codes, held_out.pos_edge_label_index, held_out.neg_edge_label_index)[0])


def train(
    logs: Logs,
    kind: str = "GCN",
    learning_rate: float = 0.01,
    predicts_links: bool = False,
    has_a_missing_value: bool = False,
    are_labels_misaligned: bool = False,
    **of_model: Any,
) -> float:
    seed_everything(0)
    model = getattr(nn, kind)(64, 32, out_channels=10, **{"num_layers": 2, "dropout": 0.2} | of_model)
    if predicts_links:
        return _predict_links(logs, model, learning_rate)
    graph = RandomNodeSplit(num_val=300, num_test=0)(_graph())
    if has_a_missing_value:
        graph.x[7, 20] = torch.nan
    if are_labels_misaligned:
        graph.y = graph.y[torch.randperm(graph.num_nodes)]
    optimizer = torch.optim.Adam(model.parameters(), learning_rate, weight_decay=5e-4)
    for epoch in range(EPOCHS):
        model.train()
        optimizer.zero_grad()
        loss = cross_entropy(model(graph.x, graph.edge_index)[graph.train_mask], graph.y[graph.train_mask])
        loss.backward()
        optimizer.step()
        logs.loss.append((epoch, loss.item()))
        model.eval()
        with torch.no_grad():
            scores = model(graph.x, graph.edge_index)
        logs.evaluation_losses.append(cross_entropy(scores[graph.val_mask], graph.y[graph.val_mask]).item())
    return logs.evaluation_losses[-1]
