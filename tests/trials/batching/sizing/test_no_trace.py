"""Probes, checks and failed steps leave no trace in a Trainer's counters or in its peak memory."""

import random
from collections import defaultdict

import datasets
import pytest
import torch
from transformers import Trainer

from tests.trials.batching.losses import Pooler, mixed
from tests.trials.batching.support import (
    OomInjector,
    logged,
    make_rows,
    make_trainer,
    over,
    trained_stock,
    weight_gap,
)


class Meter:
    total = 0


class Counting(Trainer):
    def __init__(self, **keywords):
        super().__init__(**keywords)
        self.tokens, self.meter, self.own = 0, Meter(), defaultdict(list)

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        self.tokens += int(inputs["attention_mask"].sum())
        self.meter.total += len(inputs["labels"])
        loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
        if not model.training:
            self.own["mean_logit"].append(float(outputs["logits"].mean()))
            self.own["top_logit"].append(float(outputs["logits"].max()))
        return (loss, outputs) if return_outputs else loss

    def log(self, logs, *args):
        logs.update({f"eval_{name}": sum(values) / len(values) for name, values in self.own.items()})
        self.own.clear()
        super().log(logs, *args)


@pytest.mark.parametrize(("most", "from_step"), [(16, 0), (5, 0), (5, 2)])
def test_counters_are_stocks_and_metrics_are_stocks_or_marked(tmp_path, most, from_step):
    stock, trainer = trained_stock(tmp_path, cls=Counting), make_trainer(tmp_path, cls=mixed(Counting))
    OomInjector(trainer, over(most), "backward", from_step=from_step)
    OomInjector(trainer, over(most), "evaluation")
    trainer.train()
    ours, theirs = (each.evaluate(make_rows("bert", 32, 1)) for each in (trainer, stock))
    assert (trainer.tokens, trainer.meter.total) == (stock.tokens, stock.meter.total)
    assert ours["eval_mean_logit"] == pytest.approx(theirs["eval_mean_logit"], abs=1e-6)
    assert trainer.split_dependent_metrics == (set() if most == 16 else {"top_logit"})


def test_what_a_loss_logs_in_a_probe_is_dropped(tmp_path):
    class Logging(Trainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            self.log({"rows": len(inputs["labels"])})
            return super().compute_loss(model, inputs, *args, **kwargs)

    stock, trainer = (trained_stock(tmp_path, cls=cls) for cls in (Logging, mixed(Logging)))
    assert logged(trainer, "rows") == logged(stock, "rows")


def test_a_models_own_counter_and_sparse_buffer_are_left_alone(tmp_path):
    class Annealing(Pooler):
        calls = 0

        def __init__(self):
            super().__init__()
            self.register_buffer("graph", torch.eye(3).to_sparse(), persistent=False)

        def encode(self, input_ids, attention_mask):
            self.calls += 1
            return super().encode(input_ids, attention_mask) / self.calls

    stock, trainer = (
        trained_stock(tmp_path, cls=cls, model=Annealing()) for cls in (Trainer, mixed(Trainer))
    )
    assert (trainer.model.calls, weight_gap(stock, trainer)) == (10, 0)


@pytest.mark.parametrize("limit", [None, "400KB"])
def test_the_peak_is_the_same_with_and_without_probes(tmp_path, limit):
    rows = make_rows("bert", 70) + make_rows("bert", 1, lengths=(60, 60))
    options = {
        "rows": rows,
        "memory_limit": limit,
        "args": {"max_steps": 2, "train_sampling_strategy": "sequential"},
    }
    first = make_trainer(tmp_path, **options)
    first.train()
    second = make_trainer(tmp_path, **options, findings=first.findings, trust_findings=True)
    second.train()
    assert first.peak_memory_mb == second.peak_memory_mb > 0
    assert (first.oom_count > second.oom_count) == bool(limit)


def test_a_loss_that_needs_a_full_batch_trains_as_under_stock(tmp_path):
    class Fixed(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return torch.nn.functional.cross_entropy(model(**inputs).logits, torch.arange(16) % 3)

    args = {"dataloader_drop_last": True}
    stock, trainer = (trained_stock(tmp_path, cls=cls, args=args) for cls in (Fixed, mixed(Fixed)))
    assert (trainer.exactness, weight_gap(stock, trainer)) == ("unsplittable", 0)


def test_a_model_that_rejects_some_widths_is_not_trimmed(tmp_path):
    class Picky(Pooler):
        def encode(self, input_ids, attention_mask):
            if input_ids.shape[1] in (5, 6, 7):
                raise ValueError("pad to a multiple of the chunk length")
            return super().encode(input_ids, attention_mask)

    stock, trainer = (
        trained_stock(tmp_path, model=Picky()),
        make_trainer(tmp_path, model=Picky(), max_micro_batch=4),
    )
    trainer.train()
    assert weight_gap(stock, trainer) < 1e-5


class Augmented(torch.utils.data.Dataset):
    def __init__(self):
        self.rows, self.generator = make_rows("bert", 32), random.Random(0)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, at):
        return self.rows[at] | {"labels": self.generator.randrange(3)}


def transformed():
    rows, generator = datasets.Dataset.from_list(make_rows("bert", 32)), random.Random(0)
    return rows.with_transform(
        lambda some: some | {"labels": [generator.randrange(3) for _ in some["labels"]]}
    )


@pytest.mark.parametrize("make", [Augmented, transformed])
def test_a_datasets_own_generator_gives_stocks_draws(tmp_path, make):
    stock, trainer = (
        trained_stock(tmp_path, cls=cls, rows=make(), args={"max_steps": 3})
        for cls in (Trainer, mixed(Trainer))
    )
    assert weight_gap(stock, trainer) == 0
