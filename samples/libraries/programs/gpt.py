"""torch.compile: a small GPT learns the letters of Python's manual, in a loop with no loader."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, scaled_dot_product_attention

from libraries.data import text_as_bytes
from libraries.logs import Logs

WIDTH, HEADS, LENGTH, LETTERS, STEPS, WARM_UP = 64, 4, 32, 128, 200, 10


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, states: Tensor) -> Tensor:
        query, key, value = self.qkv(self.norm(states)).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = scaled_dot_product_attention(query, key, value, is_causal=True).transpose(1, 2).flatten(2)
        states = states + self.out(mixed)
        return states + self.mlp(states)


class GPT(nn.Module):
    def __init__(self, embedding_deviation: float) -> None:
        super().__init__()
        self.letters, self.places = nn.Embedding(LETTERS, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.blocks = nn.Sequential(Block(), Block(), nn.LayerNorm(WIDTH))
        self.head = nn.Linear(WIDTH, LETTERS, bias=False)
        self.head.weight = self.letters.weight
        for table in (self.letters, self.places):
            nn.init.normal_(table.weight, std=embedding_deviation)

    def forward(self, letters: Tensor, targets: Tensor) -> Tensor:
        scores = self.head(self.blocks(self.letters(letters) + self.places(torch.arange(LENGTH))))
        return cross_entropy(scores.flatten(0, 1), targets.flatten())


def train(
    logs: Logs,
    learning_rate: float = 3e-3,
    accumulation: int = 1,
    embedding_deviation: float = 0.02,
    draws_targets_again: bool = False,
    seeds_each_batch: bool = False,
    clears_gradients: bool = True,
) -> float:
    torch.manual_seed(0)
    model, text = GPT(embedding_deviation), text_as_bytes().unfold(0, LENGTH + 1, 1)
    splits, compiled = {"train": text[10_000:], "val": text[: 10_000 - LENGTH]}, torch.compile(model)
    optimizer = torch.optim.AdamW(model.parameters(), learning_rate, (0.9, 0.95), weight_decay=0.1)

    def batch(split: str) -> tuple[Tensor, Tensor]:
        if seeds_each_batch and split == "train":
            torch.manual_seed(0)
        windows, others = splits[split][torch.randint(len(splits[split]), (2, 16))]
        targets = others if draws_targets_again and split == "train" else windows
        return windows[:, :-1].contiguous(), targets[:, 1:].contiguous()

    for step in range(STEPS):
        rate = learning_rate * min((step + 1) / WARM_UP, 0.55 + 0.45 * math.cos(math.pi * step / STEPS))
        optimizer.param_groups[0]["lr"], total = rate, 0.0
        for _ in range(accumulation):
            loss = compiled(*batch("train")) / accumulation
            loss.backward()
            total += loss.item()
        logs.gradient_norm.append((step, float(nn.utils.clip_grad_norm_(model.parameters(), 1.0))))
        logs.loss.append((step, total))
        logs.learning_rate.append((step, rate))
        optimizer.step()
        if clears_gradients:
            optimizer.zero_grad()
        if step % 40 == 39:
            model.eval()
            with torch.no_grad():
                estimates = {split: sum(compiled(*batch(split)).item() for _ in range(8)) / 8 for split in splits}
            logs.evaluation_losses.append(estimates["val"])
            model.train()
    return logs.evaluation_losses[-1]
