"""A tiny script in parts, and trials made from it."""

import random
import sys
import types
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional
from transformers import Trainer, TrainerCallback, TrainingArguments

from trials.records import Ended, Evaluated, Notice, Progress, Started
from trials.spec import MemorySpec, Settings, TrialSpec
from trials.training import jobs
from trials.training.merging import merge_saved

WORDS, WIDTH, CLASSES = 30, 8, 3
ROWS, BATCH = 22, 8  # three steps an epoch, the last one short
CUDA_OOM = "CUDA out of memory. Tried to allocate 2.00 GiB"
# Adam magnifies rounding on gradients near zero.
SGD = {"optim": "sgd", "learning_rate": 0.5}


def make_rows(count=ROWS, seed=0):
    rng = random.Random(seed)

    def words():
        return [rng.randrange(1, WORDS) for _ in range(rng.randint(2, 6))]

    return [{"x1": words(), "x2": words(), "labels": at % CLASSES} for at in range(count)]


def collate(rows):
    batch = {"labels": torch.tensor([row["labels"] for row in rows])}
    for side in ("x1", "x2"):
        ids = nn.utils.rnn.pad_sequence([torch.tensor(row[side]) for row in rows], batch_first=True)
        batch[side] = {"input_ids": ids, "attention_mask": (ids != 0).long()}
    return batch


class Tower(nn.Module):
    """A training micro-batch of more than `max_rows` runs out of memory."""

    def __init__(self, dropout, max_rows):
        super().__init__()
        self.embedding, self.dropout = nn.Embedding(WORDS, WIDTH), nn.Dropout(dropout)
        self.max_rows = max_rows

    def forward(self, input_ids, attention_mask):
        if self.training and len(input_ids) > self.max_rows:
            raise torch.OutOfMemoryError(CUDA_OOM)
        return (self.dropout(self.embedding(input_ids)) * attention_mask[..., None]).sum(1) / 4


class Pairs(nn.Module):
    """A plain module whose two towers are one."""

    def __init__(self, dropout=0.0, max_rows=sys.maxsize, norm=nn.Identity):
        super().__init__()
        self.left = self.right = Tower(dropout, max_rows)
        self.norm, self.head = norm(2 * WIDTH), nn.Linear(2 * WIDTH, CLASSES)

    def forward(self, x1, x2, labels=None):
        logits = self.head(self.norm(torch.cat([self.left(**x1), self.right(**x2)], 1)))
        loss = {} if labels is None else {"loss": functional.cross_entropy(logits, labels)}
        return loss | {"logits": logits}


class OwnLoss(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs)
        loss = self.loss_of(model, inputs, outputs["logits"])
        return (loss, outputs) if return_outputs else loss

    def loss_of(self, model, inputs, logits):
        return functional.multi_margin_loss(logits, inputs["labels"])


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(make_rows())


def accuracy(prediction):
    return {"accuracy": (prediction.predictions.argmax(-1) == prediction.label_ids).mean()}


def arguments(**fields):
    defaults = {"per_device_train_batch_size": BATCH, "num_train_epochs": 2, "learning_rate": 0.05}
    return TrainingArguments(use_cpu=True, disable_tqdm=True, save_strategy="no", **defaults | fields)


def parts(model=None, **others):
    return {
        "model": model or Pairs(),
        "args": arguments(),
        "train_dataset": make_rows(),
        "eval_dataset": make_rows(9, seed=1),
        "data_collator": collate,
        "compute_metrics": accuracy,
    } | others


def make_spec(folder, build, training=None, own=None, memory=None, **fields):
    sys.modules["my_module"] = module = types.ModuleType("my_module")
    module.build = build
    settings = Settings({"model": {}, "data": {}, "training": training or {}} | (own or {}))
    fields = {"metric": "loss", "goal": "minimize", "code_folder": str(Path(__file__).parent)} | fields
    return TrialSpec(
        "my_module:build", settings, None, directory=str(folder), memory=MemorySpec(**memory or {}), **fields
    )


class Witness(TrainerCallback):
    """Keeps what a test needs of a trial's Trainer."""

    def __init__(self):
        self.steps = 0

    def on_train_begin(self, args, state, control, optimizer, **kwargs):
        self.optimizer = optimizer.optimizer

    def on_step_end(self, args, state, control, model, **kwargs):
        self.steps = state.global_step
        self.weights = flat(model.state_dict())


@dataclass
class Run:
    spec: TrialSpec
    ended: Ended
    records: list
    witness: Witness

    def of(self, kind):
        return [record for record in self.records if isinstance(record, kind)]

    @property
    def notices(self):
        return "\n".join(notice.text for notice in self.of(Notice))

    @property
    def scores(self):
        return [evaluated.score for evaluated in self.of(Evaluated)]

    @property
    def last(self):
        return self.of(Progress)[-1]

    @property
    def batch_sizes(self):
        return [started.batch_size for started in self.of(Started)]

    @property
    def saved(self):
        return flat(load_file(self.spec.model_dir / "model.safetensors"))

    def series(self, name):
        return [each.metrics[name] for each in self.of(Progress) if name in each.metrics]


def run(spec, stop_at=None, expect="completed", share=lambda: None):
    """With `stop_at`, the trial is interrupted once it has taken that step."""
    records, witness, build_trainer = [], Witness(), jobs.build_trainer

    def witnessed(*args, **kwargs):
        trainer = build_trainer(*args, **kwargs)
        trainer.add_callback(witness)
        return trainer

    jobs.build_trainer = witnessed
    try:
        ended = jobs.train(spec, records.append, lambda: witness.steps == stop_at, share=share)
    finally:
        jobs.build_trainer = build_trainer
    assert ended.outcome == ("interrupted" if stop_at and expect == "completed" else expect), ended.reason
    if ended.outcome == "completed":
        merge_saved(spec)
    return Run(spec, ended, records, witness)


def scored_on_test(spec):
    records = []
    assert jobs.test(spec, records.append) == Ended("completed")
    [tested] = records
    return tested.metrics


def flat(state):
    return torch.cat([state[name].detach().double().flatten() for name in sorted(state)])


def gap(first, second):
    return float((first.witness.weights - second.witness.weights).abs().max())
