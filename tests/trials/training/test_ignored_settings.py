"""A configured value takes effect in a custom Trainer, or the trial is refused."""

import pytest
import torch
from torch.nn import functional
from torch.optim import SGD, AdamW
from transformers import Trainer, get_constant_schedule

from tests.trials.training.support import OwnLoss, Pairs, arguments, gap, parts


def grouped(model, name, first, second):
    return [
        {"params": model.head.parameters(), name: first},
        {"params": model.left.parameters(), name: second},
    ]


def ready_made(make=lambda model: AdamW(model.parameters(), lr=0.1), schedule=lambda optimizer: None):
    def build(settings):
        optimizer = make(model := Pairs())
        return parts(model, optimizers=(optimizer, schedule(optimizer)))

    return build


def subclass(trainer_class):
    def build(settings):
        model = Pairs()
        model.config = type("Config", (), {})()  # Trainer reads it for label smoothing
        return parts(model, trainer_class=trainer_class)

    return build


def class_and_kwargs(optimizer_class, **kwargs):
    return lambda _: parts(optimizer_cls_and_kwargs=(optimizer_class, kwargs))


class FixedOptimizer(Trainer):
    def create_optimizer(self):
        self.optimizer = SGD(self.model.parameters(), lr=0.1)


class OptimizerFromArgs(Trainer):
    def create_optimizer(self):
        self.optimizer = SGD(self.model.parameters(), lr=self.args.learning_rate / 2)


class FixedSchedule(Trainer):
    def create_scheduler(self, num_training_steps, optimizer=None):
        self.lr_scheduler = get_constant_schedule(self.optimizer)


class FixedLoader(Trainer):
    def get_train_dataloader(self):
        return torch.utils.data.DataLoader(self.train_dataset, 4, collate_fn=self.data_collator)


class Smoothing(OwnLoss):
    def loss_of(self, model, inputs, logits):
        smoothing = self.args.label_smoothing_factor
        return functional.cross_entropy(logits, inputs["labels"], label_smoothing=smoothing)


def reads_its_rate(settings):
    optimizer = SGD(grouped(model := Pairs(), "lr", 0.01, settings["training"]["learning_rate"] / 2))
    return parts(model, optimizers=(optimizer, get_constant_schedule(optimizer)))


def with_arguments(**fields):
    return lambda _: parts(args=arguments(**fields))


@pytest.mark.parametrize(
    ("build", "key", "values"),
    [
        (ready_made(), "learning_rate", (0.1, 0.2)),
        (ready_made(), "adam_beta2", (0.5, 0.9)),
        (ready_made(), "warmup_steps", (1, 3)),
        (ready_made(lambda m: AdamW(grouped(m, "weight_decay", 0.5, 0))), "weight_decay", (0.5, 0)),
        (ready_made(lambda m: SGD(m.parameters())), "optim_kwargs", ({"momentum": 0}, {"momentum": 0.9})),
        (reads_its_rate, "learning_rate", (0.1, 0.2)),
        (class_and_kwargs(SGD, lr=0.1), "learning_rate", (0.1, 0.2)),
        (class_and_kwargs(SGD, lr=0.1), "optim", ("sgd", "lamb")),
        (class_and_kwargs(AdamW, lr=0.1, weight_decay=0.1), "weight_decay", (0.1, 0.5)),
        (subclass(OptimizerFromArgs), "learning_rate", (0.1, 0.2)),
        (subclass(Smoothing), "label_smoothing_factor", (0.1, 0.2)),
        (subclass(Trainer), "label_smoothing_factor", (0.1, 0.2)),
        (with_arguments(max_steps=2), "num_train_epochs", (1, 2)),
        (with_arguments(lr_scheduler_type="constant"), "warmup_steps", (0, 3)),
    ],
)
def test_it_takes_effect(trial, build, key, values):
    assert gap(*(trial(build, {key: value}) for value in values)) > 1e-4


@pytest.mark.parametrize(
    ("build", "key", "value", "part"),
    [
        (ready_made(), "optim", "sgd", "optimizer"),
        (ready_made(), "optim_kwargs", {"momentum": 0.9}, "optimizer"),
        (ready_made(lambda m: SGD(grouped(m, "lr", 0.1, 0.01))), "learning_rate", 0.01, "optimizer"),
        (ready_made(schedule=get_constant_schedule), "learning_rate", 0.2, "optimizer"),
        (ready_made(schedule=get_constant_schedule), "warmup_steps", 2, "schedule"),
        (ready_made(schedule=get_constant_schedule), "lr_scheduler_type", "cosine", "schedule"),
        (class_and_kwargs(SGD, lr=0.1), "adam_beta1", 0.5, "optimizer"),
        (with_arguments(optim="adafactor"), "adam_epsilon", 1e-3, "optimizer"),
        (subclass(FixedOptimizer), "learning_rate", 0.2, "optimizer"),
        (subclass(OptimizerFromArgs), "weight_decay", 0.1, "optimizer"),
        (subclass(OptimizerFromArgs), "optim", "lamb", "optimizer"),
        (subclass(FixedSchedule), "warmup_steps", 2, "schedule"),
        (subclass(OwnLoss), "label_smoothing_factor", 0.1, "loss"),
    ],
)
def test_it_is_refused_before_any_update(trial, build, key, value, part):
    ran = trial(build, {key: value}, expect="failed")
    assert ran.ended.reason.startswith(f"training.{key} is {value}, but the script's own {part} would ignore")
    assert ran.witness.steps == 0


def test_a_loader_with_another_batch_size_is_refused(trial):
    assert "makes batches of 4" in trial(subclass(FixedLoader), expect="failed").ended.reason
    assert trial(subclass(FixedLoader), {"batch_size": 4}).last.optimizer_steps == 12


def test_what_the_config_does_not_set_stays_the_scripts(trial):
    build = class_and_kwargs(AdamW, lr=0.3, betas=(0.5, 0.6))
    [group, _] = trial(build, {"adam_beta1": 0.7}).witness.optimizer.param_groups
    assert (group["initial_lr"], group["betas"]) == (0.3, (0.7, 0.6))
    assert trial(build, {"optim": "sgd"}).witness.optimizer.param_groups[0]["initial_lr"] == 0.3


def test_biases_stay_exempt_from_decay(trial):
    build = ready_made(lambda model: AdamW(grouped(model, "weight_decay", 0.5, 0)))
    groups = trial(build, {"weight_decay": 0.1}).witness.optimizer.param_groups
    assert [group["weight_decay"] for group in groups] == [0.1, 0]


def test_a_ready_made_schedule_that_cannot_know_the_length_gets_a_notice(trial):
    ran = trial(ready_made(schedule=get_constant_schedule), {"batch_size": 4})
    assert "training.batch_size sets the number of steps" in ran.notices
