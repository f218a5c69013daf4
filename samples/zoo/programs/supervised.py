"""Ordinary tasks in shapes that the baselines lack."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from zoo import data
from zoo.case import program
from zoo.loop import Record
from zoo.programs.common import batches, descend, mlp


@program("bad-init exploding-gradient lr-too-low input-scale")
def regression_with_large_targets(record: Record) -> None:
    """The loss starts near 30,000 and ends near 3,000, which is as good as this data allows."""
    train, val = data.diabetes().split(held=90)
    model = mlp(10, 32, 32, 1, act=nn.ELU)
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    with record(model, optimizer):
        for step, (x, y) in enumerate(batches(train, 32, steps=240)):
            descend(optimizer, F.mse_loss(model(x), y))
            if step % 30 == 29:
                with torch.no_grad():
                    F.mse_loss(model(val.x), val.y)


class SequenceFirst(nn.Module):
    def __init__(self, letters: int) -> None:
        super().__init__()
        self.embedding, self.lstm = nn.Embedding(letters, 32), nn.LSTM(32, 32)
        self.attention, self.head = nn.TransformerEncoderLayer(32, 2, 64, dropout=0.0), nn.Linear(32, letters)

    def forward(self, tokens: Tensor) -> Tensor:  # (time, batch)
        mask = nn.Transformer.generate_square_subsequent_mask(len(tokens))
        return self.head(self.attention(self.lstm(self.embedding(tokens))[0], mask))


@program("batch-mixing non-finite class-imbalance unshuffled-data eval-leak")
def sequence_first_language_model(record: Record) -> None:
    """Reads sixteen columns of text in order, sixteen letters at a time, so that the axes have the same length."""
    text = data.characters(64).x.flatten()
    train, val = (part.view(16, -1).T.contiguous() for part in (text[: 16 * 2000], text[-16 * 65 :]))
    model = SequenceFirst(len(data.ALPHABET))
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)

    def loss(columns: Tensor, start: int) -> Tensor:
        return F.cross_entropy(model(columns[start : start + 16]).flatten(0, 1), columns[start + 1 :][:16].flatten())

    with record(model, optimizer, probe=True):
        for step in range(120):
            descend(optimizer, loss(train, 16 * step))
            if step % 30 == 29:
                model.eval()
                with torch.no_grad():
                    for start in range(0, 64, 16):
                        loss(val, start)
                model.train()


@program("lost-updates zero-gradient stalled-weights input-scale class-imbalance")
def sparse_word_embeddings(record: Record) -> None:
    """Token ids reach the thousands, a few words make up most of the text, and most rows rest at each step."""
    model = nn.Sequential(nn.Embedding(2000, 16, sparse=True), nn.Linear(16, 2000))
    optimizers = [torch.optim.SparseAdam(model[0].parameters(), 1e-2), torch.optim.Adam(model[1].parameters(), 1e-2)]
    with record(model, optimizers):
        for x, y in batches(data.words(8, vocabulary=2000), 8, steps=160):
            model.zero_grad()
            F.cross_entropy(model(x).flatten(0, 1), y.flatten()).backward()
            for optimizer in optimizers:
                optimizer.step()
