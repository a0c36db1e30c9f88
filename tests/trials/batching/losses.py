"""Defines models and Trainers whose loss couples the rows of a batch."""

import torch
from torch import nn
from torch.nn import functional
from transformers import Trainer

from tests.trials.batching.support import VOCABULARY, collate, make_rows
from trials.batching import AutoBatchMixin

CLASS_WEIGHTS = torch.tensor([1.0, 1.0, 5.0])


def mixed(cls):
    return type(cls.__name__, (AutoBatchMixin, cls), {})


class Weighted(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")
        outputs = model(**inputs)
        loss = functional.cross_entropy(outputs.logits, labels, weight=CLASS_WEIGHTS)
        return (loss, outputs) if return_outputs else loss


class WeightedAndCounted(Weighted):
    def count_loss_items(self, inputs):
        return CLASS_WEIGHTS[inputs["labels"]].sum()


class Pooler(nn.Module):
    def __init__(self, norm=nn.Identity, dropout=0.0, masked=True):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.masked = nn.Embedding(VOCABULARY, 8), masked
        self.head = nn.Sequential(nn.Dropout(dropout), norm(8), nn.Linear(8, 3))

    def encode(self, input_ids, attention_mask):
        mask = (attention_mask if self.masked else torch.ones_like(attention_mask)).unsqueeze(-1)
        return self.head((self.embedding(input_ids) * mask).sum(1) / mask.sum(1))

    def forward(self, input_ids, attention_mask, labels):
        logits = self.encode(input_ids, attention_mask)
        return {"loss": functional.cross_entropy(logits, labels), "logits": logits}


class Towers(Pooler):
    def __init__(self, dropout=0.0):
        super().__init__(dropout=dropout)
        self.temperature = nn.Parameter(torch.tensor(2.0))

    def contrast(self, left, right):
        return functional.cross_entropy(left @ right.T * self.temperature, torch.arange(len(left)))

    def forward(self, x1, x2, return_loss=True):
        left, right = self.encode(**x1), self.encode(**x2)
        return {"loss": self.contrast(left, right), "left": left}


class Cached(Trainer):
    def encode_rows(self, model, inputs):
        return model.encode(**inputs["x1"]), model.encode(**inputs["x2"])

    def loss_from_encodings(self, model, encodings, inputs):
        return model.contrast(*encodings)


def collate_pairs(rows):
    return {side: collate([row[side] for row in rows]) for side in ("x1", "x2")}


def pairs(count, seed=0):
    sides = [make_rows("bert", count, seed + side) for side in (1, 2)]
    for row in sides[0] + sides[1]:
        del row["labels"]
    return [{"x1": left, "x2": right} for left, right in zip(*sides, strict=True)]


def contrastive(dropout=0.0, **options):
    return {"model": Towers(dropout), "rows": pairs(150), "data_collator": collate_pairs} | options
