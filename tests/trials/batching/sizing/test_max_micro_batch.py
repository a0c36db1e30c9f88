import math

import pytest

from tests.trials.batching.losses import Weighted, mixed
from tests.trials.batching.support import (
    OomInjector,
    collate,
    make_rows,
    make_trainer,
    once,
    over,
    trained_stock,
    weight_gap,
)
from trials.batching import BatchCollapsed, CannotSplit

HELD_OUT = make_rows("bert", 32, 1)


@once
def evaluated_stock(folder):
    stock = trained_stock(folder)
    return stock, stock.evaluate(HELD_OUT)["eval_loss"]


@pytest.mark.parametrize("bound", [1, 5, 16, 100])
def test_no_micro_batch_is_larger_and_the_weights_are_the_same(tmp_path, bound):
    trainer = make_trainer(tmp_path, max_micro_batch=bound)
    watches = [OomInjector(trainer, over(math.inf), phase) for phase in ("forward", "evaluation")]
    trainer.train()
    stock, stock_loss = evaluated_stock(tmp_path)
    assert trainer.evaluate(HELD_OUT)["eval_loss"] == pytest.approx(stock_loss, abs=1e-5)
    assert all(max(rows for rows, _ in watch.tried) <= bound for watch in watches)
    assert trainer.settled_batch_size == trainer.settled_eval_batch_size == min(bound, 16)
    assert (trainer.oom_count, weight_gap(stock, trainer) < 1e-5) == (0, True)


def test_memory_may_still_settle_it_lower(tmp_path):
    trainer = make_trainer(tmp_path, max_micro_batch=8)
    OomInjector(trainer, over(3))
    trainer.train()
    assert trainer.settled_batch_size == 3


def test_rows_over_the_typical_length_go_in_smaller_micro_batches(tmp_path):
    rows = make_rows("bert", 200, lengths=(8, 10)) + make_rows("bert", 1, lengths=(100, 100))
    trainer = make_trainer(tmp_path, rows=rows, max_micro_batch=8, args={"max_steps": 13})
    watch = OomInjector(trainer, over(math.inf))
    trainer.train()
    assert [rows for rows, length in watch.tried if length == 100] == [1, 1]  # a probe and a step


def test_the_floor_applies(tmp_path):
    with pytest.raises(
        BatchCollapsed, match=r"only 2 rows fit.*minimum of 4 \(micro-batches are limited to 2\)"
    ):
        make_trainer(tmp_path, max_micro_batch=2, min_batch_size=4).train()


def test_it_does_not_split_an_unsplittable_loss(tmp_path):
    with pytest.raises(CannotSplit, match="about 8 rows"):
        make_trainer(tmp_path, cls=mixed(Weighted), max_micro_batch=8).train()


def test_it_counts_examples_whatever_rows_the_collator_makes_of_them(tmp_path):
    def collate_more(rows):
        return collate(rows + [row for row in rows if row["input_ids"][0] == 7])

    stock = trained_stock(tmp_path, data_collator=collate_more)
    trainer = make_trainer(tmp_path, max_micro_batch=16, data_collator=collate_more, splitting="never")
    trainer.train()
    assert (trainer.settled_batch_size, weight_gap(stock, trainer)) == (16, 0)
    with pytest.raises(CannotSplit, match="about 15 rows"):
        make_trainer(tmp_path, max_micro_batch=15, data_collator=collate_more, splitting="never").train()


@pytest.mark.parametrize("bound", [0, 2.5])
def test_a_bad_bound_is_refused(tmp_path, bound):
    with pytest.raises(ValueError, match=f"max_micro_batch must be an integer of 1 or more, not {bound}"):
        make_trainer(tmp_path, max_micro_batch=bound)
