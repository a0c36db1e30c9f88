"""Trains a German-English dual encoder with linear attention, from scratch."""

import json
import os
import re
import zlib
from pathlib import Path

import numpy
import torch
from pytorch_optimizer import Lamb
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from transformers import Trainer, TrainingArguments, set_seed

WIDTH = int(os.environ.get("WIDTH", "64"))
MARGIN = float(os.environ.get("MARGIN", "0.2"))
LEARNING_RATE = float(os.environ.get("LEARNING_RATE", "0.03"))
BATCH_SIZE = int(os.environ.get("BATCH_SIZE", "128"))
EPOCHS = int(os.environ.get("EPOCHS", "3"))
BUCKETS, STEM_LETTERS, MAX_WORDS, HEADS, SCALE = 8192, 5, 24, 4, 10


def token_ids(text):
    """Returns hashed word stems, so that no vocabulary is needed. 0 is padding."""
    words = re.findall(r"\w+|[^\w\s]", text.lower())[:MAX_WORDS] or [""]
    return [1 + zlib.crc32(word[:STEM_LETTERS].encode()) % (BUCKETS - 1) for word in words]


def read_pairs(path):
    with Path(path).open(encoding="utf-8") as lines:
        return [{"x1": token_ids(row["de"]), "x2": token_ids(row["en"])} for row in map(json.loads, lines)]


def collate(rows):
    batch = {}
    for side in ("x1", "x2"):
        ids = pad_sequence([torch.tensor(row[side]) for row in rows], batch_first=True)
        batch[side] = {"input_ids": ids, "attention_mask": (ids != 0).long()}
    return batch


class LinearAttention(nn.Module):
    """Sums over the keys first, so that the cost grows with the length and not with its square."""

    def __init__(self, width):
        super().__init__()
        self.project_in, self.project_out = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, states, mask):
        queries, keys, values = self.project_in(states).unflatten(-1, (3, HEADS, -1)).unbind(2)
        queries, keys = functional.elu(queries) + 1, (functional.elu(keys) + 1) * mask[..., None, None]
        summary = torch.einsum("bthk,bthv->bhkv", keys, values)
        totals = (queries * keys.sum(1, keepdim=True)).sum(-1, keepdim=True)
        return self.project_out((torch.einsum("bthk,bhkv->bthv", queries, summary) / totals).flatten(2))


class DualEncoder(nn.Module):
    """Encodes both languages with one tower."""

    def __init__(self, width):
        super().__init__()
        self.embedding = nn.Embedding(BUCKETS, width)
        self.norm, self.attention = nn.LayerNorm(width), LinearAttention(width)
        self.dropout = nn.Dropout(0.1)

    def encode(self, input_ids, attention_mask):
        states = self.dropout(self.embedding(input_ids))
        states = states + self.attention(self.norm(states), attention_mask)
        return functional.normalize((states * attention_mask[..., None]).sum(1), dim=-1)

    def forward(self, x1, x2, return_loss=True):  # return_loss makes Trainer evaluate without labels
        return self.encode(**x1), self.encode(**x2)


def margin_loss(german, english, margin):
    """Each sentence must find its translation among the batch's, in both directions."""
    scores = SCALE * (german @ english.T - margin * torch.eye(len(german), device=german.device))
    right = torch.arange(len(german), device=german.device)
    return (functional.cross_entropy(scores, right) + functional.cross_entropy(scores.T, right)) / 2


class PairTrainer(Trainer):
    def __init__(self, margin, **keywords):
        super().__init__(**keywords)
        self.margin = margin

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        german, english = model(**inputs)
        loss = margin_loss(german, english, self.margin)
        return (loss, (loss, german, english)) if return_outputs else loss

    def prediction_step(self, model, inputs, *args, **kwargs):
        loss, (german, english), _ = super().prediction_step(model, inputs, *args, **kwargs)
        return loss, german, english  # the translations serve as labels


def retrieval(prediction):
    scores = prediction.predictions @ prediction.label_ids.T
    ranks = (scores >= numpy.diag(scores)[:, None]).sum(1)
    return {"accuracy": (ranks == 1).mean(), "recall@10": (ranks <= 10).mean()}


def main():
    set_seed(0)
    data = {name: read_pairs(os.environ[f"{name.upper()}_FILE"]) for name in ("train", "validation", "test")}
    args = TrainingArguments(
        "out",
        per_device_train_batch_size=BATCH_SIZE,
        per_device_eval_batch_size=128,
        num_train_epochs=EPOCHS,
        warmup_steps=0.1,
        eval_strategy="epoch",
    )
    trainer = PairTrainer(
        model=DualEncoder(WIDTH),
        margin=MARGIN,
        args=args,
        train_dataset=data["train"],
        eval_dataset=data["validation"],
        data_collator=collate,
        compute_metrics=retrieval,
        optimizer_cls_and_kwargs=(Lamb, {"lr": LEARNING_RATE}),
    )
    trainer.train()
    print(trainer.evaluate(data["test"], metric_key_prefix="test"))


if __name__ == "__main__":
    main()
