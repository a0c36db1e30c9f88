import math
import random

import datasets
import numpy
import pytest
import torch
from transformers import TrainerCallback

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
from trials.batching import BatchCollapsed
from trials.batching.memory import device

ADAM = {"optim": "adamw_torch", "learning_rate": 1e-3}


@pytest.mark.parametrize("most", [1, 20, 63, 64])
def test_settles_at_the_largest_size_in_few_tries(tmp_path, most):
    args = {"per_device_train_batch_size": 64, "max_steps": 1}
    trainer = make_trainer(tmp_path, rows=make_rows("bert", 200), args=args)
    injector = OomInjector(trainer, over(most))
    trainer.train()
    check_runs, step_runs = 4, math.ceil(64 / most)
    assert trainer.settled_batch_size == most
    assert len(injector.tried) - check_runs - step_runs <= math.log2(64) + 3


@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, torch.optim.Rprop, torch.optim.NAdam])
def test_the_probe_leaves_weights_and_random_state_untouched(tmp_path, optimizer):
    def collate_randomly(rows):
        random.random(), numpy.random.random(), torch.rand(1)
        return collate(rows)

    def run(train):
        model = build_model("bert", dropout=0.2)
        parts = {
            "optimizers": (optimizer(model.parameters(), lr=0.01), None),
            "data_collator": collate_randomly,
        }
        return train(tmp_path, model=model, **parts), (random.random(), numpy.random.random(), torch.rand(1))

    def train_ours(folder, **options):
        trainer = make_trainer(folder, **options)
        trainer.train()
        return trainer

    (stock, stock_samples), (trainer, samples) = run(trained_stock), run(train_ours)
    assert (weight_gap(stock, trainer), samples) == (0, stock_samples)


def test_two_rows_fit_under_a_minimum_of_eight(tmp_path):
    trainer = make_trainer(tmp_path, min_batch_size=8)
    OomInjector(trainer, over(2))
    with pytest.raises(BatchCollapsed, match=r"only 2 rows fit at length 14.*minimum of 8.*CUDA out of mem"):
        trainer.train()
    assert (trainer.settled_batch_size, trainer.state.global_step) == (2, 0)
    assert weight_gap(trainer, make_trainer(tmp_path)) == 0


def test_a_batch_under_the_minimum_that_fits_whole_is_no_collapse(tmp_path):
    trainer = make_trainer(tmp_path, min_batch_size=32)
    trainer.train()
    assert trainer.settled_batch_size == 16


def with_outlier(count, at):
    rows = make_rows("bert", count, lengths=(8, 10))
    rows[at] = make_rows("bert", 1, lengths=(200, 200))[0]
    return rows


class LazyRows(torch.utils.data.Dataset):
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]


def ten_thousand_rows(container):
    args = {"per_device_train_batch_size": 256, "max_steps": 40}
    return {"rows": container(with_outlier(10_000, at=4321)), "args": args}


@once
def stock_on_ten_thousand_rows(folder):
    return trained_stock(folder, **ten_thousand_rows(list))


@pytest.mark.parametrize("container", [list, datasets.Dataset.from_list, LazyRows])
def test_one_long_row_in_ten_thousand_prunes_nothing(tmp_path, container):
    stock = stock_on_ten_thousand_rows(tmp_path)
    trainer = make_trainer(tmp_path, min_batch_size=32, **ten_thousand_rows(container))
    injector = OomInjector(trainer, lambda rows, length: rows * length > 399)
    trainer.train()
    assert trainer.settled_batch_size == 39
    assert injector.tried[::-1].index((1, 200)) < 40 * 7  # it was trained on, alone
    assert weight_gap(stock, trainer) < 1e-5


@pytest.mark.parametrize("container", [list, datasets.Dataset.from_list])
def test_settles_at_zero_if_the_longest_row_does_not_fit_alone(tmp_path, container):
    trainer = make_trainer(tmp_path, rows=container(with_outlier(500, at=77)))
    OomInjector(trainer, lambda rows, length: length > 100)
    with pytest.raises(BatchCollapsed, match="a row of length 200 does not fit even alone"):
        trainer.train()
    assert (trainer.settled_batch_size, trainer.state.global_step) == (0, 0)


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = iter(rows)  # can be read only once

    def __iter__(self):
        return self.rows


def test_a_stream_settles_on_its_first_rows_and_loses_none(tmp_path):
    stock = trained_stock(tmp_path, rows=Stream(with_outlier(160, at=100)))
    trainer = make_trainer(tmp_path, rows=Stream(with_outlier(160, at=100)), min_batch_size=16)
    OomInjector(trainer, lambda rows, length: rows * length > 250)
    trainer.train()
    assert trainer.settled_batch_size == 16
    assert weight_gap(stock, trainer) < 1e-5


def test_an_oom_at_step_30_of_50_is_logged_and_keeps_the_progress(tmp_path):
    trainer = make_trainer(tmp_path, args={"max_steps": 50})
    OomInjector(trainer, over(6), from_step=30)
    trainer.train()
    assert logged(trainer, "settled_batch_size")[:50] == [16] * 30 + [6] * 20
    assert logged(trainer, "step")[:50] == list(range(1, 51))


def test_a_late_fall_under_the_floor_collapses(tmp_path):
    trainer = make_trainer(tmp_path, min_batch_size=8)
    OomInjector(trainer, over(3), from_step=2)
    with pytest.raises(BatchCollapsed, match="only 3 rows fit"):
        trainer.train()
    assert trainer.state.global_step == 2


def test_a_transient_oom_does_not_count_as_a_collapse(tmp_path):
    stock = trained_stock(tmp_path)
    trainer = make_trainer(tmp_path, min_batch_size=8)
    OomInjector(trainer, first_times(5), from_step=2)  # the step, and every try of the first probe
    trainer.train()
    assert trainer.settled_batch_size >= 8
    assert weight_gap(stock, trainer) < 1e-5


def limited(folder, limit, **args):
    args = {"per_device_train_batch_size": 64, "max_steps": 3} | args
    rows = make_rows("bert", 200, lengths=(40, 40))
    model = build_model("bert", vocab_size=20_000)  # 1.3 MB of weights
    return make_trainer(folder, model=model, rows=rows, args=args, memory_limit=limit)


def test_the_cpu_limit_is_enforced_and_used(tmp_path):
    sizes = []
    for limit in ("9MB", "11MB", "1GB"):
        trainer = limited(tmp_path, limit, **ADAM, per_device_train_batch_size=192)
        trainer.train()
        sizes.append((trainer.settled_batch_size, trainer.peak_memory_mb))
    assert 0 < sizes[0][0] < sizes[1][0] < sizes[2][0] == 192
    assert 9 * 0.85 < sizes[0][1] <= 9 < sizes[1][1] <= 11 < sizes[2][1]


def test_memory_is_reserved_for_adams_state(tmp_path):
    sgd = limited(tmp_path, "5MB")
    sgd.train()
    assert sgd.settled_batch_size > 0
    adam = limited(tmp_path, "5MB", **ADAM)
    with pytest.raises(BatchCollapsed, match="optimizer step already fill the memory"):
        adam.train()
    assert (adam.settled_batch_size, adam.state.global_step) == (0, 0)


def test_probes_stay_within_the_free_ram(tmp_path, monkeypatch):
    monkeypatch.setattr(device, "free_ram", lambda: 8_000_000)
    trainer = limited(tmp_path, None, per_device_train_batch_size=4096, max_steps=1)
    injector = OomInjector(trainer, over(math.inf))
    trainer.train()
    assert 1 < trainer.settled_batch_size < 200
    assert max(rows for rows, _ in injector.tried) < 1000
    assert trainer.peak_memory_mb < 1.4 + 8


def test_trainers_own_memory_metrics_keep_working(tmp_path):
    args = {"skip_memory_metrics": False, "max_steps": 2}
    trainer = make_trainer(tmp_path, args=args, eval_dataset=make_rows("bert", 8))
    OomInjector(trainer, over(4))
    assert "train_mem_cpu_peaked_delta" in trainer.train().metrics
    assert "eval_mem_cpu_peaked_delta" in trainer.evaluate()


def test_a_failed_optimizer_step_is_not_replayed(tmp_path):
    trainer = make_trainer(tmp_path, args=ADAM)
    calls = []

    class FailAtThirdStep(TrainerCallback):
        def on_train_begin(self, args, state, control, optimizer, **kwargs):
            optimizer.optimizer.register_step_pre_hook(self.count)

        def count(self, *_):
            calls.append(trainer.state.global_step)
            if len(calls) == 3:
                raise torch.OutOfMemoryError("CUDA out of memory")

    trainer.add_callback(FailAtThirdStep())
    with pytest.raises(torch.OutOfMemoryError):
        trainer.train()
    assert calls == [0, 1, 2]
