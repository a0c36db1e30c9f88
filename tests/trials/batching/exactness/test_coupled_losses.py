"""Losses that splitting would change are caught, and each way out works."""

import copy

import datasets
import pytest
import torch
import transformers
from torch import nn
from torch.utils.data import DataLoader
from transformers import Trainer

from tests.trials.batching.losses import (
    Cached,
    Pooler,
    Weighted,
    WeightedAndCounted,
    contrastive,
    mixed,
    pairs,
)
from tests.trials.batching.support import (
    VOCABULARY,
    OomInjector,
    build_model,
    first_times,
    make_rows,
    make_trainer,
    over,
    trained_stock,
    weight_gap,
)
from trials.batching import CannotSplit


def experts():
    torch.manual_seed(0)
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_local_experts": 4}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(vocab_size=VOCABULARY, output_router_logits=True, **shape, **heads)
    return {"kind": "llama", "model": transformers.MixtralForCausalLM(config)}


INEXACT = {
    "class weights": (Weighted, lambda: {"model": build_model("bert", dropout=0.2)}),
    "BatchNorm": (Trainer, lambda: {"model": Pooler(nn.BatchNorm1d, dropout=0.2)}),
    "in-batch negatives": (Trainer, lambda: contrastive(dropout=0.2)),
    "router loss": (Trainer, experts),
}


@pytest.mark.parametrize("case", INEXACT)
def test_an_inexact_split_is_refused_with_the_ways_out(tmp_path, case):
    cls, options = INEXACT[case]
    trainer = make_trainer(tmp_path, cls=mixed(cls), **options())
    OomInjector(trainer, over(9))
    ways_out = r"count_loss_items.*encode_rows.*on_oom: shrink.*allow_inexact"
    with pytest.raises(CannotSplit, match=ways_out) as refusal:
        trainer.train()
    assert (refusal.value.rows_that_fit, trainer.state.global_step) == (9, 0)


@pytest.mark.parametrize("case", INEXACT)
def test_with_ample_memory_it_runs_whole_and_the_check_leaves_no_trace(tmp_path, case):
    cls, options = INEXACT[case]
    stock = trained_stock(tmp_path, cls=cls, **options())
    trainer = make_trainer(tmp_path, cls=mixed(cls), **options())
    trainer.train()
    assert (trainer.exactness, weight_gap(stock, trainer)) == ("unsplittable", 0)


def test_a_transient_oom_is_redone_whole_with_the_running_statistics_put_back(tmp_path):
    stock = trained_stock(tmp_path, model=Pooler(nn.BatchNorm1d, dropout=0.2))
    trainer = make_trainer(tmp_path, model=Pooler(nn.BatchNorm1d, dropout=0.2))
    OomInjector(trainer, first_times(1), "backward", from_step=3)
    trainer.train()
    assert (trainer.oom_count, weight_gap(stock, trainer)) == (1, 0)


def test_a_lasting_oom_later_is_refused_too(tmp_path):
    trainer = make_trainer(tmp_path, cls=mixed(Weighted))
    OomInjector(trainer, over(9), from_step=2)
    with pytest.raises(CannotSplit, match="about 9 rows"):
        trainer.train()


def test_one_rare_weighted_class_is_caught(tmp_path):
    rows = [row | {"labels": 2 if at == 333 else at % 2} for at, row in enumerate(make_rows("bert", 1000))]
    trainer = make_trainer(tmp_path, cls=mixed(Weighted), rows=rows)
    trainer.train()
    assert trainer.exactness == "unsplittable"


def test_class_weights_are_caught_in_bf16(tmp_path):
    trainer = make_trainer(tmp_path, cls=mixed(Weighted), args={"bf16": True, "max_steps": 1})
    trainer.train()
    assert trainer.exactness == "unsplittable"


def test_a_count_of_loss_items_makes_class_weights_exact(tmp_path):
    stock = trained_stock(tmp_path, cls=Weighted)
    trainer = make_trainer(tmp_path, cls=mixed(WeightedAndCounted))
    OomInjector(trainer, over(5))
    OomInjector(trainer, over(3), "evaluation")
    trainer.train()
    rows = make_rows("bert", 16, 1)
    assert (trainer.exactness, weight_gap(stock, trainer) < 1e-5) == ("exact", True)
    assert trainer.evaluate(rows)["eval_loss"] == pytest.approx(stock.evaluate(rows)["eval_loss"], abs=1e-5)


@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_cached_gradients_of_64_pairs_where_8_fit(tmp_path, phase, accumulation):
    args = {"per_device_train_batch_size": 64, "gradient_accumulation_steps": accumulation}
    stock = trained_stock(tmp_path, **contrastive(args=args))
    trainer = make_trainer(tmp_path, cls=mixed(Cached), **contrastive(args=args))
    OomInjector(trainer, over(8), phase, from_step=2 if phase == "backward" else 0)
    OomInjector(trainer, over(3), "evaluation")
    trainer.train()
    rows = pairs(32, seed=5)
    assert (trainer.exactness, trainer.settled_batch_size) == ("exact", 8)
    assert weight_gap(stock, trainer) < 1e-5
    assert trainer.evaluate(rows)["eval_loss"] == pytest.approx(stock.evaluate(rows)["eval_loss"], abs=1e-5)


def test_gradient_caching_replays_dropout(tmp_path):
    trainer = make_trainer(tmp_path, cls=mixed(Cached), **contrastive(dropout=0.5, args={"max_steps": 1}))
    OomInjector(trainer, over(8))
    outputs = []
    trainer.model.head.register_forward_hook(lambda module, inputs, output: outputs.append(output.detach()))
    trainer.train()
    first, second = outputs[-8:-4], outputs[-4:]  # two micro-batches over two sides, twice
    assert all(torch.equal(one, other) for one, other in zip(first, second, strict=True))


def test_the_approximation_can_be_accepted_and_is_recorded(tmp_path):
    trainer = make_trainer(tmp_path, cls=mixed(Weighted), splitting="always")
    OomInjector(trainer, over(9))
    trainer.train()
    assert (trainer.exactness, trainer.state.global_step) == ("approximate", 10)


def test_unverified_if_two_rows_do_not_fit(tmp_path):
    trainer = make_trainer(tmp_path)
    OomInjector(trainer, over(1))
    trainer.train()
    assert trainer.exactness == "unverified"


def test_padding_stays_for_a_model_that_reads_it(tmp_path):
    stock = trained_stock(tmp_path, model=Pooler(masked=False))
    trainer = make_trainer(tmp_path, model=Pooler(masked=False))
    OomInjector(trainer, over(8))
    trainer.train()
    assert (trainer.exactness, weight_gap(stock, trainer) < 1e-5) == ("exact", True)


def test_evaluation_splits_batchnorm_but_not_class_weights(tmp_path):
    rows = make_rows("bert", 16, 1)
    normed, weighted = (
        make_trainer(tmp_path, model=Pooler(nn.BatchNorm1d)),
        make_trainer(tmp_path, cls=mixed(Weighted)),
    )
    for trainer in (normed, weighted):
        trainer.train()
    whole = normed.evaluate(rows)["eval_loss"]
    for trainer in (normed, weighted):
        OomInjector(trainer, over(9), "evaluation")
    assert normed.evaluate(rows)["eval_loss"] == pytest.approx(whole, abs=1e-6)
    with pytest.raises(CannotSplit, match="evaluation loss changes"):
        weighted.evaluate(rows)


def test_evaluation_without_training_is_checked_too(tmp_path):
    trainer = make_trainer(tmp_path, cls=mixed(Trainer), **contrastive())
    OomInjector(trainer, over(3), "evaluation")
    with pytest.raises(CannotSplit, match="evaluation loss changes"):
        trainer.evaluate(pairs(16))


class WeightedByTarget(Weighted):
    def compute_loss(self, model, inputs, *args, **kwargs):
        inputs["labels"] = inputs.pop("target").long()
        return super().compute_loss(model, inputs, *args, **kwargs)


@pytest.mark.parametrize("kind", [int, float])
@pytest.mark.parametrize("container", [list, datasets.Dataset.from_list])
def test_a_rare_weighted_class_is_caught_under_any_name_and_type(tmp_path, kind, container):
    rows = [row | {"target": kind(2 * (at == 333))} for at, row in enumerate(make_rows("bert", 1000))]
    rows = container([{key: each for key, each in row.items() if key != "labels"} for row in rows])
    args = {"remove_unused_columns": False, "max_steps": 1}
    trainer = make_trainer(tmp_path, cls=mixed(WeightedByTarget), rows=rows, args=args)
    trainer.train()
    assert trainer.exactness == "unsplittable"


def test_a_router_loss_is_caught_in_bf16(tmp_path):
    trainer = make_trainer(tmp_path, args={"bf16": True, "max_steps": 1}, **experts())
    trainer.train()
    assert trainer.exactness == "unsplittable"


class Counting(Pooler):
    def __init__(self):
        super().__init__()
        self.register_buffer("passes", torch.zeros(()))

    def forward(self, input_ids, attention_mask, labels):
        self.passes = self.passes + 1
        return super().forward(input_ids, attention_mask, labels)


def test_a_buffer_that_is_assigned_anew_is_put_back(tmp_path):
    trainer = make_trainer(tmp_path, model=Counting())
    trainer.train()
    assert trainer.model.passes == 10


def test_a_training_step_that_bypasses_the_mixin_is_refused(tmp_path):
    class Bypassing(mixed(Trainer)):
        training_step = Trainer.training_step

    trainer = make_trainer(tmp_path, cls=Bypassing)
    with pytest.raises(TypeError, match="replaces AutoBatchMixin's"):
        trainer.train()
    assert trainer.state.global_step == 0


@pytest.mark.parametrize(("slope", "expected"), [(1e-5, "unsplittable"), (0, "exact")])
def test_a_slow_schedule_by_the_losss_own_calls_is_caught(tmp_path, slope, expected):
    class Annealing(Trainer):
        calls = 0

        def compute_loss(self, *args, **kwargs):
            self.calls += 1
            return super().compute_loss(*args, **kwargs) * (1 - slope * self.calls)

    trainer = make_trainer(tmp_path, cls=mixed(Annealing), args={"max_steps": 2})
    trainer.train()
    assert (trainer.exactness, trainer.calls) == (expected, 2)


def test_batches_after_a_first_one_of_one_example_are_checked(tmp_path):
    class ByBudget(Weighted):
        def get_train_dataloader(self):
            batches = [[0], list(range(1, 17))]
            return DataLoader(self.train_dataset, batch_sampler=batches, collate_fn=self.data_collator)

    with pytest.raises(CannotSplit, match="gradient"):
        make_trainer(tmp_path, cls=mixed(ByBudget), max_micro_batch=8).train()


def test_a_mask_that_is_uneven_only_in_a_later_batch_becomes_the_rule(tmp_path):
    class Masked(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            mask = inputs.pop("target_mask")
            return ((model(**inputs).logits - 1) ** 2 * mask).sum() / mask.sum()

    rows = [row | {"target_mask": [1, at != 20, at != 20]} for at, row in enumerate(make_rows("bert", 32))]
    args = {"remove_unused_columns": False, "train_sampling_strategy": "sequential", "max_steps": 2}
    trainer = make_trainer(tmp_path, cls=mixed(Masked), rows=rows, args=args, max_micro_batch=4)
    trainer.train()
    stock = trained_stock(tmp_path, cls=Masked, rows=rows, args=args)
    assert (trainer.exactness, weight_gap(stock, trainer) < 1e-5) == ("exact", True)


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize(("reduction", "expected"), [("sum", "unsplittable"), ("batchmean", "exact")])
def test_a_term_that_is_zero_without_dropout_is_checked(tmp_path, reduction, expected, checkpointing):
    class RDrop(Trainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            first, second = model(**inputs), model(**inputs)
            views = (each.logits.log_softmax(-1) for each in (first, second))
            return first.loss + nn.functional.kl_div(*views, reduction=reduction, log_target=True)

    model = build_model("bert", dropout=0.1, initializer_range=0.3)
    if checkpointing:
        model.gradient_checkpointing_enable()
    trainer = make_trainer(tmp_path, cls=mixed(RDrop), model=model, args={"max_steps": 1})
    trainer.train()
    assert trainer.exactness == expected


UPDATES = {
    "in place": lambda ours, theirs: ours.data.lerp_(theirs.data, 0.1),
    "assigned": lambda ours, theirs: setattr(ours, "data", ours.data * 0.9 + theirs.data * 0.1),
    "foreach": lambda ours, theirs: torch._foreach_mul_([ours.data], 0.9),
    "never": lambda ours, theirs: None,
}


@pytest.mark.parametrize("update", UPDATES)
def test_a_moving_average_is_not_moved_by_probes_or_micro_batches(tmp_path, update):
    class MeanTeacher(Trainer):
        def __init__(self, **parts):
            super().__init__(**parts)
            self.teacher = copy.deepcopy(self.model)

        def compute_loss(self, model, inputs, *args, **kwargs):
            for pair in zip(self.teacher.parameters(), model.parameters(), strict=True):
                UPDATES[update](*pair)
            outputs = model(**inputs)
            return outputs.loss + (outputs.logits - self.teacher(**inputs).logits.detach()).square().mean()

    options = {"args": {"max_steps": 3}}
    trainer = trained_stock(tmp_path, cls=mixed(MeanTeacher), **options)
    stock = trained_stock(tmp_path, cls=MeanTeacher, **options)
    assert trainer.exactness == ("exact" if update == "never" else "unsplittable")
    for pair in zip(trainer.teacher.parameters(), stock.teacher.parameters(), strict=True):
        torch.testing.assert_close(*pair, rtol=0, atol=1e-7)
    if update != "never":
        with pytest.raises(CannotSplit, match="moving average"):
            trained_stock(tmp_path, cls=mixed(MeanTeacher), max_micro_batch=4, **options)
