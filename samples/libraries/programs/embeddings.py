"""sentence-transformers: a pretrained encoder learns to match a number in digits with the same in words."""

import random
from typing import Any

import torch
from datasets import Dataset
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer, SentenceTransformerTrainingArguments
from sentence_transformers.sentence_transformer import losses
from transformers import set_seed

from libraries.data import in_words, numbers
from libraries.logs import Logs
from libraries.programs.hugging_face import ENCODER, PLAIN, evaluating, fit

HELD_OUT = 64


def _columns(loss: str, values: list[int]) -> dict[str, list[Any]]:
    anchors, words = list(map(str, values)), list(map(in_words, values))
    others = words[1:] + words[:1]
    if loss == "TripletLoss":
        return {"anchor": anchors, "positive": words, "negative": others}
    if loss in ("CoSENTLoss", "CosineSimilarityLoss"):
        scores = [float(at % 2) for at in range(len(values))]
        seconds = [own if score else other for own, other, score in zip(words, others, scores, strict=True)]
        return {"first": anchors, "second": seconds, "score": scores}
    return {"anchor": anchors, "positive": words}


def train(
    logs: Logs,
    loss: str = "MultipleNegativesRankingLoss",
    of_loss: dict[str, Any] | None = None,
    dimensions: list[int] | None = None,
    shuffled_column: str | None = None,
    **settings: Any,
) -> float:
    set_seed(0)
    model, held_out = SentenceTransformer(ENCODER), numbers(800)[:HELD_OUT]
    criterion = getattr(losses, loss)(model, **of_loss or {})
    columns = _columns(loss, numbers(800)[HELD_OUT:])
    if shuffled_column:
        random.shuffle(columns[shuffled_column])
    trainer = SentenceTransformerTrainer(
        model,
        SentenceTransformerTrainingArguments(**PLAIN | evaluating(2) | {"max_steps": 90} | settings),
        Dataset.from_dict(columns),
        Dataset.from_dict(_columns(loss, held_out)),
        losses.MatryoshkaLoss(model, criterion, dimensions) if dimensions else criterion,
    )
    fit(trainer, logs)
    scores = model.similarity(model.encode(list(map(str, held_out))), model.encode(list(map(in_words, held_out))))
    return float(torch.nn.functional.cross_entropy(20 * scores, torch.arange(HELD_OUT)))
