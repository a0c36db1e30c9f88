import multiprocessing
import random

import psutil
import pytest
import torch
from torch.utils.data import IterableDataset
from transformers import TrainerCallback

from tests.trials.batching.support import (
    OomInjector,
    collate,
    first_times,
    make_rows,
    make_trainer,
    over,
    trained_stock,
    weight_gap,
)
from trials.batching import AutoBatchTrainer, BatchCollapsed


def workers():
    return {child.pid for child in multiprocessing.active_children()}


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_workers_start_once_and_end_with_training(tmp_path):
    seen = []

    class Census(TrainerCallback):
        def on_step_begin(self, args, state, control, **kwargs):
            seen.append((workers(), psutil.Process().num_fds()))

    before = workers()
    trainer = make_trainer(
        tmp_path,
        args={"dataloader_num_workers": 1, "eval_strategy": "steps", "eval_steps": 1},
        eval_dataset={"a": make_rows("bert", 9, 1), "b": make_rows("bert", 9, 2)},
        callbacks=[Census()],
    )
    OomInjector(trainer, first_times(1), from_step=3)
    OomInjector(trainer, first_times(1), "evaluation", from_step=6)
    trainer.train()
    assert trainer.oom_count == 2
    assert len(seen[1][0] - before) == 3
    assert all(pids == seen[1][0] for pids, _ in seen[1:])
    # Each prefetched tensor holds a descriptor, so compare the same step of two epochs.
    assert seen[9][1] <= seen[4][1]
    assert workers() == before


def test_persistent_workers_score_the_set_that_was_asked_for(tmp_path):
    sets = [make_rows("bert", 9, seed) for seed in range(7)]
    expected = [make_trainer(tmp_path).evaluate(rows)["eval_loss"] for rows in sets]
    before = workers()
    trainer = make_trainer(tmp_path, args={"dataloader_num_workers": 1}, eval_dataset=sets[0])
    assert [trainer.evaluate(rows)["eval_loss"] for rows in sets] == expected
    assert len(workers() - before) == 5
    trainer.end()
    assert workers() == before


def test_workers_end_with_a_collapse(tmp_path):
    before = workers()
    trainer = make_trainer(tmp_path, args={"dataloader_num_workers": 1}, min_batch_size=8)
    OomInjector(trainer, over(2))
    with pytest.raises(BatchCollapsed):
        trainer.train()
    assert workers() == before


class Reshuffled(IterableDataset):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(random.Random(self.epoch).sample(make_rows("bert", 32), 32))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_workers_see_a_dataset_that_changes_with_the_epoch(tmp_path):
    args = {"dataloader_num_workers": 1, "max_steps": 3}
    trainer = make_trainer(tmp_path, rows=Reshuffled(), args=args)
    trainer.train()
    assert weight_gap(trained_stock(tmp_path, rows=Reshuffled(), args=args), trainer) == 0


class FollowingStock(AutoBatchTrainer):
    follows_stock = True


def with_random_labels(rows):
    return collate([row | {"labels": random.randrange(3)} for row in rows])


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("persistent", [False, True])
def test_workers_that_follow_stock_have_its_draws(tmp_path, persistent):
    class DrawsFirst(TrainerCallback):
        def on_train_begin(self, *args, **kwargs):
            torch.rand(1)  # Stock seeds its workers from the state that it finds, and not from the seed.

    args = {"dataloader_num_workers": 1, "dataloader_persistent_workers": persistent, "max_steps": 7}
    parts = {"args": args, "data_collator": with_random_labels, "callbacks": [DrawsFirst()]}
    ours = trained_stock(tmp_path, cls=FollowingStock, max_micro_batch=5, **parts)
    assert weight_gap(trained_stock(tmp_path, **parts), ours) < 1e-5
