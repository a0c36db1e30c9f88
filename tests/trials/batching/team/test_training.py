"""Several processes train as one does."""

import random

import pytest
import torch
from torch import nn
from transformers import Trainer

from tests.trials.batching.losses import Cached, Pooler, WeightedAndCounted, contrastive, mixed, pairs
from tests.trials.batching.ranks import on_ranks, outcome
from tests.trials.batching.support import (
    OomInjector,
    build_model,
    collate,
    logged,
    make_rows,
    make_trainer,
    over,
    trained_stock,
    weight_gap,
)
from trials.tasks.trainers.weighted import WeightedClassTrainer


def train(team, folder, options, oom=None, checkpoint=None):
    """Only the last rank runs out of memory. All but the first start from other weights."""
    options = options()
    trainer = make_trainer(
        folder / str(team.rank), team=team, **options | {"cls": mixed(options.get("cls", Trainer))}
    )
    for parameter in trainer.model.parameters():
        parameter.data += team.rank
    is_short = oom is not None and team.rank == team.size - 1
    watch = OomInjector(trainer, over(3 if is_short else 10_000), **oom or {})
    trainer.train(resume_from_checkpoint=checkpoint)
    return outcome(trainer, tried=watch.tried, raised=watch.raised)


class Given:
    """Options that hold nothing to be built."""

    def __init__(self, **options):
        self.options = options

    def __call__(self):
        return self.options


def assert_as_one_process(folder, size, options, oom=None):
    ranks, stock = on_ranks(size, train, folder, options, oom), trained_stock(folder, **options())
    assert not any(isinstance(rank, Exception) for rank in ranks), ranks
    assert weight_gap(stock, ranks[0]) < 1e-5 < weight_gap(stock, make_trainer(folder, **options())) / 100
    for rank in ranks:
        assert weight_gap(ranks[0], rank) == 0
        assert logged(rank, "loss") == pytest.approx(logged(stock, "loss"), abs=1e-5)
        assert logged(rank, "grad_norm") == pytest.approx(logged(stock, "grad_norm"), rel=1e-4)
        assert rank.exactness == "exact"
    return ranks


@pytest.mark.parametrize(
    "oom", [{"phase": "forward"}, {"phase": "backward", "from_step": 2}], ids=["forward", "backward"]
)
@pytest.mark.parametrize("kind", ["bert", "llama"])
def test_two_ranks_of_which_one_runs_out_of_memory(tmp_path, kind, oom):
    ample, short = assert_as_one_process(tmp_path, 2, Given(kind=kind), oom)
    assert ample.settled_batch_size == short.settled_batch_size == 3
    assert ample.oom_count == short.oom_count == short.raised > ample.raised == 0
    assert [rows for rows, _ in ample.tried[-10:]] == [8, 8, 8, 8, 3] * 2  # its share, and nothing redone


@pytest.mark.parametrize("kind", ["bert", "gpt2"])
def test_three_ranks_with_a_batch_of_16_and_a_last_batch_of_2(tmp_path, kind):
    ranks = assert_as_one_process(tmp_path, 3, Given(kind=kind, rows=make_rows(kind, 66)))
    assert [rank.settled_batch_size for rank in ranks] == [6, 6, 6]


def test_an_accumulation_window_is_replayed_by_one_rank(tmp_path):
    options = Given(kind="llama", args={"gradient_accumulation_steps": 2})
    assert_as_one_process(tmp_path, 2, options, {"phase": "backward", "from_step": 1})


def test_class_weights_with_a_count(tmp_path):
    assert_as_one_process(tmp_path, 2, Given(cls=WeightedAndCounted), {})


class BuiltInWeighted(WeightedClassTrainer):
    def __init__(self, **keywords):
        super().__init__({"a": 0, "c": 5}, ["a", "b", "c"], **keywords)


def test_class_weights_of_a_built_in_task(tmp_path):
    assert_as_one_process(tmp_path, 2, Given(cls=BuiltInWeighted, args={"label_smoothing_factor": 0.2}), {})


def cached():
    return contrastive(cls=Cached, rows=pairs(66))


def cached_and_accumulated():
    return cached() | {"args": {"gradient_accumulation_steps": 2}}


@pytest.mark.parametrize(
    ("size", "options", "phase"), [(3, cached, "forward"), (2, cached_and_accumulated, "backward")]
)
def test_in_batch_negatives_are_those_of_the_whole_batch(tmp_path, size, options, phase):
    ranks = assert_as_one_process(tmp_path, size, options, {"phase": phase, "from_step": 2})
    assert ranks[0].oom_count == ranks[-1].raised > 0


class Experts(nn.Module):
    """Row n uses expert n alone, so in a step an expert has a gradient on one rank or on none."""

    def __init__(self):
        super().__init__()
        self.experts = nn.ParameterList(torch.ones(2) for _ in range(9))
        self.embedding = nn.Embedding.from_pretrained(torch.zeros(1, 1))

    def forward(self, number):
        return {"loss": torch.stack([self.experts[each].square().sum() for each in number]).mean()}


def experts():
    model = Experts()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.1)
    rows, args = [{"number": number} for number in range(9)], {"per_device_train_batch_size": 4}
    return {"model": model, "rows": rows, "args": args, "optimizers": (optimizer, None)}


def test_a_parameter_without_a_gradient_is_left_alone(tmp_path):
    assert_as_one_process(tmp_path, 2, experts)


class NeedsTrainingMode(torch.optim.SGD):
    """As schedule-free optimizers do."""

    def train(self):
        self.is_training = True

    def eval(self):
        self.is_training = False

    def step(self, closure=None):
        assert self.is_training
        return super().step(closure)


def evaluated_before_a_last_batch_of_one():
    model, rows = build_model("bert"), make_rows("bert", 65)
    parts = {"optimizers": (NeedsTrainingMode(model.parameters(), lr=0.1), None), "eval_dataset": rows[:4]}
    return {"model": model, "rows": rows, "args": {"eval_strategy": "steps", "eval_steps": 4}, **parts}


def test_a_rank_without_rows_still_readies_its_optimizer(tmp_path):
    assert_as_one_process(tmp_path, 2, evaluated_before_a_last_batch_of_one)


def mask_at_random(rows, generator=None):
    batch = collate(rows)
    hidden = torch.rand(batch["labels"].shape, generator=generator) < 0.5
    return batch | {"labels": batch["labels"].masked_fill(hidden, -100)}


def test_a_collator_that_masks_at_random(tmp_path):
    assert_as_one_process(tmp_path, 2, Given(kind="llama", data_collator=mask_at_random), {})


class OwnMasks:
    def __init__(self, seed):
        self.generator = torch.Generator().manual_seed(seed)

    def __call__(self, rows):
        return mask_at_random(rows, self.generator)


def train_with_masks_by_rank(team, folder):
    return train(team, folder, Given(kind="llama", data_collator=OwnMasks(team.rank)))


def test_ranks_whose_collators_differ_train_on_the_firsts_batch(tmp_path):
    ranks = on_ranks(2, train_with_masks_by_rank, tmp_path)
    alone = make_trainer(tmp_path, "llama", data_collator=OwnMasks(0))
    alone.train()
    assert max(weight_gap(alone, rank) for rank in ranks) < 1e-5


def train_with_a_scaler(team, folder):
    """One rank's gradient overflows in one step, as it may in fp16."""
    trainer = make_trainer(folder, team=team)
    trainer.accelerator.scaler = scaler = torch.amp.GradScaler("cpu", init_scale=2.0**10)
    trainer.accelerator.unscale_gradients = lambda: scaler.unscale_(trainer.optimizer.optimizer)
    if team.rank == 1:
        bias = trainer.model.classifier.bias
        bias.register_hook(lambda gradient: gradient * torch.inf if trainer.state.global_step == 3 else None)
    trainer.train()
    return outcome(trainer, scale=scaler.get_scale())


def test_an_overflow_on_one_rank_skips_the_step_on_all(tmp_path):
    first, second = on_ranks(2, train_with_a_scaler, tmp_path)
    assert (first.scale, second.scale, weight_gap(first, second)) == (2.0**9, 2.0**9, 0)


def train_with_batchnorm(team, folder):
    trainer = make_trainer(folder, model=Pooler(nn.BatchNorm1d), splitting="always", team=team)
    trainer.train()
    return outcome(trainer)


def test_an_accepted_approximation_is_tagged_and_keeps_the_buffers_equal(tmp_path):
    first, second = on_ranks(2, train_with_batchnorm, tmp_path)
    assert (first.exactness, second.exactness, weight_gap(first, second)) == ("approximate", "approximate", 0)
    assert first.model["head.1.num_batches_tracked"] == 10


def note_masks(team, folder):
    rows = make_rows("bert", 64, lengths=(5, 5))
    trainer = make_trainer(folder, model=Pooler(dropout=0.5), rows=rows, args={"max_steps": 2}, team=team)
    masks = []
    trainer.model.head[0].register_forward_hook(lambda _, __, output: masks.append((output == 0).tolist()))
    trainer.train()
    return masks[-2:], (torch.rand(1).item(), random.random())


def test_dropout_differs_by_rank_and_step_while_the_datas_generators_do_not(tmp_path):
    (first_masks, first_samples), (second_masks, second_samples) = on_ranks(2, note_masks, tmp_path)
    assert len({str(mask) for mask in first_masks + second_masks}) == 4
    assert first_samples == second_samples


SAVING = {"save_strategy": "steps", "save_steps": 3, "optim": "adamw_torch", "learning_rate": 1e-2}


def with_dropout():
    return {"model": build_model("bert", dropout=0.3), "args": SAVING}


def cached_with_dropout():
    return contrastive(dropout=0.3, cls=Cached, args=SAVING)


@pytest.mark.parametrize("options", [with_dropout, cached_with_dropout])
def test_resuming_from_the_first_ranks_checkpoint_is_bit_exact(tmp_path, options):
    unbroken = on_ranks(2, train, tmp_path, options, {})
    resumed = on_ranks(2, train, tmp_path / "again", options, {}, str(tmp_path / "0" / "checkpoint-6"))
    assert len(resumed[0].tried) < len(unbroken[0].tried)
    assert [weight_gap(unbroken[0], rank) for rank in resumed] == [0, 0]


def mean_prediction(prediction):
    labelled = prediction.label_ids != -100
    return {"mean": float(prediction.predictions[labelled].mean())}


def tagging():
    return {"kind": "bert-tokens", "compute_metrics": mean_prediction}


def evaluate(team, folder, options, rows):
    options = options()
    trainer = make_trainer(folder, team=team, **options | {"cls": mixed(options.get("cls", Trainer))})
    for parameter in trainer.model.parameters():
        parameter.data += team.rank if team else 0
    watch = OomInjector(trainer, over(2 if team and team.rank == 1 else 16), "evaluation")
    output = trainer.predict(rows)
    metrics = {name: output.metrics.get(name) for name in ("test_loss", "test_mean")}
    return metrics, output.predictions, watch.tried[-2:], trainer.oom_count


@pytest.mark.parametrize(("options", "rows"), [(tagging, make_rows("bert-tokens", 34)), (cached, pairs(34))])
def test_evaluation_is_shared_and_gives_what_one_process_does(tmp_path, options, rows):
    ranks = on_ranks(3, evaluate, tmp_path, options, rows)
    expected, expected_predictions, _, _ = evaluate(None, tmp_path, options, rows)
    for metrics, predictions, last_shapes, oom_count in ranks:
        assert metrics == ranks[0][0] == pytest.approx(expected, abs=1e-5)
        assert predictions == pytest.approx(expected_predictions, abs=1e-5)
        assert max(rows for rows, _ in last_shapes) <= 6
        assert oom_count == ranks[1][3] > 0


def train_under_limits(team, folder):
    limit = "1GB" if team.rank else "300KB"
    trainer = make_trainer(
        folder, rows=make_rows("bert", 71, lengths=(40, 40)), memory_limit=limit, team=team
    )
    trainer.train()
    return outcome(trainer)


def test_the_peak_is_the_largest_and_the_size_the_least(tmp_path):
    limited, ample = on_ranks(2, train_under_limits, tmp_path)
    assert limited.peak_memory_mb == ample.peak_memory_mb > 0.3
    assert 0 < limited.settled_batch_size == ample.settled_batch_size < 8


def findings_of_a_team(team, folder):
    trainer = make_trainer(folder, team=team, args={"max_steps": 1})
    OomInjector(trainer, over(3 + 2 * team.rank))
    trainer.train()
    return trainer.findings


def test_a_team_reports_its_most_cautious_rank(tmp_path):
    first, second = on_ranks(2, findings_of_a_team, tmp_path)
    assert first == second
    assert first["probe"]["14"] == {"fit": 3, "fail": 4}
