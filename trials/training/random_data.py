"""Finds out whether a script's batches are drawn at random, since a checkpoint cannot restore such draws."""

import pickle
import random
from typing import Any

import numpy
import torch
from torch.utils.data import IterableDataset

from trials.batching.state_snapshot import Snapshot
from trials.training.callbacks.run_metadata import plain


def may_draw_at_random(trainer: Any) -> bool:
    """Makes one batch twice. Data for which that cannot be done, such as a stream, may draw too."""
    if isinstance(trainer.train_dataset, IterableDataset):
        return True
    snapshot = Snapshot(trainer.args.device)
    try:
        loader = trainer.get_train_dataloader()
        rows, before = range(min(trainer.args.train_batch_size, len(loader.dataset))), _generators()
        first, second = (
            repr(plain(loader.collate_fn([loader.dataset[at] for at in rows]))) for _ in range(2)
        )
        return first != second or _generators() != before
    except Exception:
        return True
    finally:
        snapshot.restore()


def _generators() -> bytes:
    return pickle.dumps([random.getstate(), numpy.random.get_state(), torch.get_rng_state().tolist()])
