"""Activation checkpointing saves a run that would collapse, and a collapse says what it would reach."""

import pickle
import random
import re

import pytest
import torch
from torch import nn
from transformers import Trainer
from transformers.modeling_layers import GradientCheckpointingLayer

from tests.trials.batching.losses import Weighted, mixed
from tests.trials.batching.ranks import on_ranks, outcome
from tests.trials.batching.support import (
    OomInjector,
    build_model,
    make_rows,
    make_trainer,
    once,
    trained_stock,
    weight_gap,
)
from trials.batching import BatchCollapsed, CannotSplit
from trials.batching.memory.measurements import Measurements
from trials.batching.sizing import rescue

LIMIT = 950_000


def options(kind="llama", model=None, rows=None, **args):
    return {
        "model": build_model(kind) if model is None else model,
        "rows": rows or make_rows(kind, 16, lengths=(8, 8)),
        "args": {"max_steps": 2, "per_device_train_batch_size": 8} | args,
    }


def deep(**args):
    """Its activations outweigh all else. Adam's state is part of what a probe must find room for."""
    model, rows = build_model("llama", num_hidden_layers=4), make_rows("llama", 16, lengths=(60, 60))
    return options(model=model, rows=rows, optim="adamw_torch", max_steps=1, **args)


def is_checkpointing(model):
    return any(getattr(module, "gradient_checkpointing", False) for module in model.modules())


def tight(trainer, without, with_it, **injection):
    """Lets that many rows fit without activation checkpointing, and with it."""

    def too_big(rows, length):
        return rows > (with_it if is_checkpointing(trainer.model) else without)

    return OomInjector(trainer, too_big, **injection)


def shortage(trainer, kind=BatchCollapsed):
    with pytest.raises(kind) as raised:
        trainer.train()
    assert not is_checkpointing(trainer.model)
    return raised.value


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr("trials.batching.sizing.size_finder.TRANSIENT_OOM_SECONDS", 0)
    monkeypatch.setattr("trials.batching.memory.device.DeviceMemory.release", lambda self: None)


@once
def rescued_under_the_limit(folder):
    trainer = make_trainer(folder, memory_limit=LIMIT, min_batch_size=3, rescue=True, **deep())
    trainer.train()
    return trainer


def test_a_collapse_names_the_size_at_which_the_rescue_settles(tmp_path):
    rescued = rescued_under_the_limit(tmp_path)
    assert (rescued.was_rescued, rescued.exactness) == (True, "exact")
    assert 3 <= rescued.settled_batch_size < 8
    assert rescued.peak_memory_mb * 10**6 <= LIMIT
    assert not is_checkpointing(rescued.model)
    plain = make_trainer(tmp_path, memory_limit=LIMIT, min_batch_size=3, **deep())
    collapse = shortage(plain)
    assert collapse.rescue == f"With memory.rescue: true, {rescued.settled_batch_size} rows would fit"
    assert collapse.rescue in str(pickle.loads(pickle.dumps(collapse)))
    assert (plain.settled_batch_size, plain.was_rescued) == (collapse.settled_batch_size, False)
    assert plain.findings["probe"] == rescued.findings["probe"] != rescued.findings["checkpointed probe"]


def test_earlier_findings_give_the_same_rescue_and_mislead_no_plain_run(tmp_path):
    first = rescued_under_the_limit(tmp_path)
    known = {"memory_limit": LIMIT, "findings": first.findings, "trust_findings": True}
    second = make_trainer(tmp_path, min_batch_size=3, rescue=True, **known, **deep())
    second.train()
    assert (second.was_rescued, second.settled_batch_size) == (True, first.settled_batch_size)
    assert (weight_gap(first, second), second.oom_count) == (0, 0)
    plain = make_trainer(tmp_path, rescue=True, **known, **deep())
    plain.train()
    assert (plain.was_rescued, plain.settled_batch_size) == (False, first.findings["probe"]["60"]["fit"])


def test_measurements_with_and_without_checkpointing_are_kept_apart():
    measurements = Measurements({"probe": {"9": {"fit": 1, "fail": 2}}}, trusted=True)
    measurements.is_checkpointed = True
    assert (measurements.fits("probe", 4, 9), measurements.likely_rows(9)) == (None, None)
    measurements.record("probe", 4, 9, fitted=True)
    measurements.record("evaluation", 5, 9, fitted=False)
    measurements.is_checkpointed = False
    assert (measurements.fits("probe", 4, 9), measurements.fits("evaluation", 5, 9)) == (False, False)


def test_a_run_that_fits_its_floor_never_checkpoints(tmp_path):
    runs = [make_trainer(tmp_path, min_batch_size=2, rescue=each, **options()) for each in (False, True)]
    tried = []
    for trainer in runs:
        tried.append(tight(trainer, 2, 8).tried)
        trainer.train()
    assert (tried[0], runs[1].was_rescued, runs[1].settled_batch_size) == (tried[1], False, 2)


class Wrapper(nn.Module):
    """It is a plain module, and the model inside it would fill a cache."""

    def __init__(self):
        super().__init__()
        self.inner = build_model("gpt2", dropout=0.3, use_cache=True)

    def forward(self, input_ids, attention_mask, labels):
        return {"loss": self.inner(input_ids, attention_mask=attention_mask, labels=labels).loss}


def with_lora():
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=2, lora_dropout=0.3, init_lora_weights=False, task_type="CAUSAL_LM")
    return get_peft_model(build_model("llama", num_hidden_layers=2), config)


class Normalised(nn.Module):
    """It updates running statistics, reads them, and draws from Python's generator."""

    def __init__(self):
        super().__init__()
        self.norm, self.linear = nn.BatchNorm1d(16), nn.Linear(16, 16)

    def forward(self, hidden):
        shift = self.norm.running_mean + random.random()
        return self.linear(self.norm(hidden.flatten(0, 1)).view_as(hidden) + shift).tanh()


class OwnNoise(nn.Linear):
    def __init__(self):
        super().__init__(16, 16)
        self.generator = torch.Generator().manual_seed(0)

    def forward(self, hidden):
        return super().forward(hidden * torch.rand(16, generator=self.generator))


def with_mlp(make):
    model = build_model("llama")
    model.model.layers[0].mlp = make()
    return model


@pytest.mark.parametrize(
    ("kind", "make"),
    [
        ("bert", lambda: build_model("bert", dropout=0.3)),
        ("t5", lambda: build_model("t5", dropout=0.3)),
        ("gpt2", Wrapper),
        ("llama", with_lora),
        ("llama", lambda: with_mlp(Normalised)),
    ],
    ids=["bert", "t5", "wrapped", "lora", "batch norm"],
)
def test_a_rescued_run_has_stock_weights_and_buffers_with_dropout_on(tmp_path, kind, make):
    trainer = make_trainer(tmp_path, min_batch_size=8, rescue=True, **options(kind, make()))
    tight(trainer, 2, 8)
    trainer.train()
    assert (trainer.was_rescued, trainer.settled_batch_size) == (True, 8)
    stock = trained_stock(tmp_path, **options(kind, make()))
    assert weight_gap(stock, trainer) < 1e-7 < weight_gap(stock, make_trainer(tmp_path, model=make())) / 1000


def test_the_layers_are_really_recomputed(tmp_path):
    trainer, calls = make_trainer(tmp_path, min_batch_size=8, rescue=True, **options()), []
    watch, layer = tight(trainer, 2, 8), trainer.model.model.layers[0]
    layer.input_layernorm.register_forward_hook(lambda *_: calls.append(watch.step))
    trainer.train()
    assert isinstance(layer, GradientCheckpointingLayer)
    assert calls.count(1) == 2


class CachedMeans(Trainer):
    def encode_rows(self, model, inputs):
        return model.bert(inputs["input_ids"]).last_hidden_state.mean(1)

    def loss_from_encodings(self, model, encodings, inputs):
        return nn.functional.cross_entropy(encodings @ encodings.T / 4, torch.arange(len(encodings)).roll(1))

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return self.loss_from_encodings(model, self.encode_rows(model, inputs), inputs)


def test_a_cached_gradient_is_that_of_the_same_split_without_checkpointing(tmp_path):
    runs = []
    for without in (4, 1):
        model = build_model("bert", dropout=0.3)
        runs.append(
            make_trainer(
                tmp_path, cls=mixed(CachedMeans), min_batch_size=4, rescue=True, **options("bert", model)
            )
        )
        tight(runs[-1], without, 4)
        runs[-1].train()
    assert [(each.was_rescued, each.settled_batch_size) for each in runs] == [(False, 4), (True, 4)]
    assert weight_gap(*runs) == 0


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_memory_that_is_taken_away_later_is_made_up_for(tmp_path, phase):
    trainer = make_trainer(tmp_path, min_batch_size=3, rescue=True, **options())
    tight(trainer, 1, 4, from_step=1, phase=phase)
    trainer.train()
    assert (trainer.was_rescued, trainer.settled_batch_size) == (True, 4)
    assert "checkpointed probe" not in trainer.findings  # The lack of memory may pass.
    assert weight_gap(trained_stock(tmp_path, **options()), trainer) < 1e-6


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(make_rows("llama", 15, lengths=(8, 8)) + make_rows("llama", 1, 1, lengths=(30, 30)))


@pytest.mark.parametrize(
    ("longest", "may_rescue", "note"),
    [(30, True, None), (30, False, "at least 8 rows would fit"), (20, False, "would not help")],
)
def test_a_long_row_of_a_stream_is_what_a_later_rescue_measures(tmp_path, longest, may_rescue, note):
    trainer = make_trainer(tmp_path, rescue=may_rescue, **options(rows=Stream()))
    OomInjector(trainer, lambda rows, length: length > (longest if is_checkpointing(trainer.model) else 8))
    if note:
        assert note in shortage(trainer).rescue
        assert trainer.settled_batch_size == 0
    else:
        trainer.train()
        assert weight_gap(trained_stock(tmp_path, **options(rows=Stream())), trainer) < 1e-6


def test_splitting_is_checked_once_two_rows_fit(tmp_path):
    trainer = make_trainer(tmp_path, min_batch_size=2, rescue=True, **options())
    tight(trainer, 0, 3)
    trainer.train()
    assert (trainer.settled_batch_size, trainer.exactness) == (3, "exact")


@pytest.mark.parametrize(
    ("may_rescue", "with_it", "settled", "note"),
    [
        (False, 2, 2, "memory.rescue would not help: activation checkpointing fits no more rows"),
        (False, 3, 2, "With memory.rescue: true, only 3 rows would fit"),
        (False, 6, 2, "With memory.rescue: true, 6 rows would fit"),
        (False, 99, 2, "With memory.rescue: true, at least 8 rows would fit"),
        (True, 1, 2, "memory.rescue did not help: activation checkpointing fits no more rows"),
        (True, 3, 3, "That is with activation checkpointing"),
    ],
)
def test_a_collapse_says_what_checkpointing_reaches(tmp_path, may_rescue, with_it, settled, note):
    trainer = make_trainer(tmp_path, min_batch_size=4, rescue=may_rescue, **options())
    tight(trainer, 2, with_it)
    collapse = shortage(trainer)
    assert (collapse.rescue, collapse.settled_batch_size) == (note, settled)
    assert (trainer.settled_batch_size, trainer.was_rescued) == (settled, False)


def test_advice_counts_no_errors_and_stops_at_its_budget(tmp_path, monkeypatch):
    counts = []
    for is_supported, with_it in ((False, 2), (True, 3)):
        trainer = make_trainer(tmp_path, min_batch_size=4, **options())
        for each in (trainer.model, trainer.model.model):
            each.supports_gradient_checkpointing = is_supported
        tight(trainer, 2, with_it)
        assert ("does not support" in shortage(trainer).rescue) != is_supported
        counts.append(trainer.oom_count)
    assert counts[0] == counts[1]
    monkeypatch.setattr(rescue, "ADVICE_BUDGET_ON_CPU", 1)
    trainer = make_trainer(tmp_path, min_batch_size=4, **options())
    tight(trainer, 2, 7)
    assert shortage(trainer).rescue == "With memory.rescue: true, at least 4 rows would fit"


class Refusing(nn.Linear):
    def __init__(self):
        super().__init__(16, 16)
        self.owner = []

    def forward(self, hidden):
        if is_checkpointing(*self.owner):
            raise ValueError("no checkpointing here.")
        return super().forward(hidden)


@pytest.mark.parametrize("may_rescue", [False, True])
@pytest.mark.parametrize(
    ("mlp", "note"), [(OwnNoise, "changes this model's gradient"), (Refusing, "raises ValueError: no check")]
)
def test_a_model_that_checkpointing_breaks_still_collapses(tmp_path, mlp, note, may_rescue):
    model = with_mlp(mlp)
    model.model.layers[0].mlp.owner = [model]
    trainer = make_trainer(tmp_path, min_batch_size=4, rescue=may_rescue, **options(model=model))
    tight(trainer, 2, 8)
    assert f"not help: activation checkpointing {note}" in shortage(trainer).rescue
    assert trainer.settled_batch_size == 2


def test_a_run_that_checkpoints_anyway_or_is_capped_has_nothing_to_try(tmp_path):
    trainer = make_trainer(tmp_path, min_batch_size=4, rescue=True, **options(gradient_checkpointing=True))
    tight(trainer, 2, 2)
    with pytest.raises(BatchCollapsed, match=r"That is with activation checkpointing$"):
        trainer.train()
    assert is_checkpointing(trainer.model)
    capped = make_trainer(tmp_path, min_batch_size=4, max_micro_batch=2, rescue=True, **options())
    assert shortage(capped).rescue == ""


def test_a_batch_that_cannot_be_split_is_kept_whole(tmp_path):
    def run(with_it, **keywords):
        trainer = make_trainer(tmp_path, cls=mixed(Weighted), **options("bert"), **keywords)
        tight(trainer, 4, with_it)
        return trainer

    (trainer := run(8, rescue=True)).train()
    assert (trainer.was_rescued, trainer.exactness) == (True, "unsplittable")
    assert weight_gap(trained_stock(tmp_path, cls=Weighted, **options("bert")), trainer) == 0
    assert re.search(r"true, only 6 rows would fit\. The ways out", str(shortage(run(6), CannotSplit)))
    assert shortage(run(6, rescue=True, splitting="never"), CannotSplit).rows_that_fit == 6
    assert shortage(shrinking := run(6, splitting="never"), CannotSplit).rows_that_fit == 4
    assert "checkpointed probe" not in shrinking.findings


def on_a_rank(team, folder):
    trainer = make_trainer(folder / str(team.rank), team=team, min_batch_size=2, rescue=True, **options())
    tight(trainer, 1 if team.rank else 8, 2)
    trainer.train()
    return outcome(trainer, was_rescued=trainer.was_rescued)


def test_all_ranks_report_the_rescue_of_one(tmp_path):
    ranks, stock = on_ranks(2, on_a_rank, tmp_path), trained_stock(tmp_path, **options())
    assert [(each.was_rescued, each.settled_batch_size) for each in ranks] == [(True, 2)] * 2
    assert weight_gap(*ranks) == 0
    assert weight_gap(stock, ranks[0]) < 1e-6
