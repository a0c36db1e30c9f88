"""With dropout off, running out of memory leaves the weights as a stock Trainer's at the full batch."""

from functools import partial

import pytest
import torch
from torch.nn import functional
from transformers import Seq2SeqTrainer, Seq2SeqTrainingArguments, Trainer

from tests.trials.batching.support import (
    OomInjector,
    build_model,
    collate,
    first_times,
    logged,
    make_rows,
    make_trainer,
    once,
    over,
    trained_stock,
    weight_gap,
)
from trials.batching import AutoBatchMixin

KINDS = ["bert", "bert-tokens", "gpt2", "llama", "t5"]
PLACES = {
    "forward": {"phase": "forward"},
    "backward": {"phase": "backward"},
    "mid-epoch forward": {"phase": "forward", "from_step": 2},
    "mid-epoch backward": {"phase": "backward", "from_step": 7},
    "evaluation": {"phase": "evaluation"},
}


def evaluating(kind):
    return {"args": {"eval_strategy": "steps", "eval_steps": 3}, "eval_dataset": make_rows(kind, 21, 1)}


@once
def evaluated_stock(folder, kind):
    return trained_stock(folder, kind, **evaluating(kind))


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("kind", KINDS)
def test_ten_steps_match_a_stock_trainer(tmp_path, kind, place):
    stock = evaluated_stock(tmp_path, kind)
    trainer = make_trainer(tmp_path, kind, **evaluating(kind))
    injector = OomInjector(trainer, over(5), **PLACES[place])
    trainer.train()

    assert injector.raised == trainer.oom_count > 0
    assert trainer.settled_batch_size == (16 if place == "evaluation" else 5)
    assert trainer.exactness == "exact"
    assert weight_gap(stock, trainer) < 1e-5 < weight_gap(stock, make_trainer(tmp_path, kind)) / 100
    assert logged(trainer, "loss") == pytest.approx(logged(stock, "loss"), abs=1e-5)
    assert logged(trainer, "learning_rate") == logged(stock, "learning_rate")
    assert [(entry["step"], "eval_loss" in entry) for entry in trainer.state.log_history] == [
        (entry["step"], "eval_loss" in entry) for entry in stock.state.log_history
    ]


def test_ample_memory_is_bit_identical_to_stock_with_dropout_and_adam(tmp_path):
    args = {"optim": "adamw_torch", "learning_rate": 1e-2, "weight_decay": 0.1}
    stock = trained_stock(tmp_path, model=build_model("bert", dropout=0.3), args=args)
    trainer = make_trainer(tmp_path, model=build_model("bert", dropout=0.3), args=args)
    trainer.train()
    assert (weight_gap(stock, trainer), trainer.oom_count, trainer.settled_batch_size) == (0, 0, 16)


def test_optimizer_state_matches_after_splitting(tmp_path):
    args = {"optim": "adamw_torch", "learning_rate": 1e-4}
    stock = trained_stock(tmp_path, args=args)
    trainer = make_trainer(tmp_path, args=args)
    OomInjector(trainer, over(3), "backward", from_step=4)
    trainer.train()
    ours, theirs = (each.optimizer.state_dict()["state"] for each in (trainer, stock))
    torch.testing.assert_close(ours, theirs, atol=1e-6, rtol=1e-3)


def test_48_requested_where_10_fit(tmp_path):
    options = {"rows": make_rows("bert", 480), "args": {"per_device_train_batch_size": 48}}
    stock = trained_stock(tmp_path, **options)
    trainer = make_trainer(tmp_path, **options)
    OomInjector(trainer, over(10))
    trainer.train()
    assert (trainer.settled_batch_size, trainer.state.global_step) == (10, 10)
    assert weight_gap(stock, trainer) < 1e-5


@once
def stock_with_loss_kwargs(folder, kind, loss_kwargs):
    stock = make_trainer(folder, kind, Trainer)
    stock.model_accepts_loss_kwargs = loss_kwargs
    stock.train()
    return stock


@pytest.mark.parametrize("most", [16, 4, 1])
@pytest.mark.parametrize("loss_kwargs", [True, False])
@pytest.mark.parametrize("kind", ["gpt2", "llama", "bert-tokens"])
def test_micro_batch_size_and_loss_kwargs_change_nothing(tmp_path, kind, loss_kwargs, most):
    stock, trainer = stock_with_loss_kwargs(tmp_path, kind, loss_kwargs), make_trainer(tmp_path, kind)
    OomInjector(trainer, over(most))
    trainer.model_accepts_loss_kwargs = loss_kwargs
    trainer.train()
    assert logged(trainer, "loss") == pytest.approx(logged(stock, "loss"), abs=1e-5)
    assert logged(trainer, "grad_norm") == pytest.approx(logged(stock, "grad_norm"), rel=1e-4)
    assert weight_gap(stock, trainer) < 1e-5


class RowCounter(torch.nn.Module):
    """Row n adds exactly one to the gradient of weight n. Some micro-batches fail after that."""

    def __init__(self, failures):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(32))
        self.failures = failures
        self.fail_at = None
        self.weight.register_post_accumulate_grad_hook(self.maybe_fail)

    def forward(self, number):
        self.numbers = number.tolist()
        return {"loss": -32 * self.weight[number].mean()}

    def maybe_fail(self, _):
        if self.fail_at in self.numbers and len(set(self.numbers)) > 1 and self.failures:
            self.failures -= 1
            raise torch.OutOfMemoryError("CUDA out of memory")


def test_three_ooms_in_one_step_count_each_row_once(tmp_path):
    model = RowCounter(failures=3)
    model.fail_at = 17  # in no probe
    args = {"per_device_train_batch_size": 32, "max_steps": 1, "learning_rate": 1, "max_grad_norm": 0}
    trainer = make_trainer(tmp_path, model=model, rows=[{"number": n} for n in range(32)], args=args)
    trainer.train()
    assert trainer.oom_count == 3
    assert model.weight.tolist() == pytest.approx([1] * 32)


@pytest.mark.parametrize("kind", ["bert", "llama"])
def test_an_accumulation_window_is_replayed(tmp_path, kind):
    args = {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 3}
    stock = trained_stock(tmp_path, kind, args=args)
    trainer = make_trainer(tmp_path, kind, args=args)
    calls = iter(range(1000))
    injector = OomInjector(trainer, lambda rows, length: next(calls) == 2, "backward", from_step=1)
    trainer.train()
    assert injector.raised == 1
    assert weight_gap(stock, trainer) < 1e-5


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("gpt2", {"data_collator": partial(collate, side="left")}),
        ("bert-tokens", {"data_collator": partial(collate, width=30)}),
        ("bert", {"args": {"label_smoothing_factor": 0.1}}),
        ("llama", {"args": {"gradient_checkpointing": True}}),
    ],
    ids=["left padding", "fixed padding", "label smoothing", "gradient checkpointing"],
)
def test_other_settings_stay_exact(tmp_path, kind, options):
    stock = trained_stock(tmp_path, kind, **options)
    trainer = make_trainer(tmp_path, kind, **options)
    OomInjector(trainer, over(3), "backward")
    trainer.train()
    assert (trainer.settled_batch_size, trainer.exactness) == (3, "exact")
    assert weight_gap(stock, trainer) < 1e-5


def test_bf16_splits_within_its_rounding(tmp_path):
    stock = trained_stock(tmp_path, args={"bf16": True})
    trainer = make_trainer(tmp_path, args={"bf16": True})
    OomInjector(trainer, over(3))
    trainer.train()
    assert trainer.exactness == "exact"
    assert weight_gap(stock, trainer) < 1e-3


def test_a_gradient_scaler_sees_one_step(tmp_path):
    """This runs fp16's scaler on the CPU. Its first scale overflows, so some steps are skipped."""
    stock, trainer = make_trainer(tmp_path, cls=Trainer), make_trainer(tmp_path)
    OomInjector(trainer, over(3), "backward", from_step=4)
    for each in (stock, trainer):
        each.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**10, growth_interval=3)
        each.accelerator.unscale_gradients = lambda each=each: each.accelerator.scaler.unscale_(
            each.optimizer.optimizer
        )
        each.train()
    assert trainer.accelerator.scaler.get_scale() == stock.accelerator.scaler.get_scale() == 2.0**13
    assert weight_gap(stock, trainer) < 1e-5


class CustomStep(Trainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        labels = inputs.pop("labels")
        loss = functional.cross_entropy(model.train()(**inputs).logits, labels)
        self.accelerator.backward(loss)
        return loss.detach()


def test_a_training_step_that_skips_compute_loss(tmp_path):
    stock = trained_stock(tmp_path, cls=CustomStep)
    trainer = make_trainer(tmp_path, cls=type("Mine", (AutoBatchMixin, CustomStep), {}))
    OomInjector(trainer, over(5), "backward", from_step=3)
    trainer.train()
    assert weight_gap(stock, trainer) < 1e-5


def test_the_mixin_generates_with_seq2seq_trainer(tmp_path):
    args = {"arguments_class": Seq2SeqTrainingArguments, "predict_with_generate": True}
    stock = trained_stock(tmp_path, "t5", Seq2SeqTrainer, args=args)
    trainer = make_trainer(tmp_path, "t5", type("Mine", (AutoBatchMixin, Seq2SeqTrainer), {}), args=args)
    OomInjector(trainer, over(5))
    OomInjector(trainer, over(3), "evaluation")
    trainer.train()
    ours, theirs = (each.predict(make_rows("t5", 20, 1), max_new_tokens=5) for each in (trainer, stock))
    assert weight_gap(stock, trainer) < 1e-5
    assert ours.predictions.tolist() == theirs.predictions.tolist()


def test_the_mixin_must_come_first():
    with pytest.raises(TypeError, match="before the Trainer"):
        type("Mine", (Trainer, AutoBatchMixin), {})


def test_one_seed_gives_one_result_when_split_with_dropout(tmp_path):
    trainers = []
    for _ in range(2):
        trainers.append(make_trainer(tmp_path, model=build_model("bert", dropout=0.3)))
        OomInjector(trainers[-1], first_times(1), from_step=3)
        trainers[-1].train()
    assert weight_gap(*trainers) == 0
