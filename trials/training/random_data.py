"""Looks after the random draws of a script's batches, which no checkpoint restores."""

import pickle
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy
import torch
from torch.utils.data import IterableDataset
from transformers import set_seed

from trials.batching.state_snapshot import Contents, Snapshot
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


@contextmanager
def draws_undone(trainer: Any) -> Iterator[None]:
    """Restores the global generators after the block, and any that the collator has."""
    saved = Snapshot(trainer.args.device), Contents([trainer.data_collator], through_functions=True)
    yield
    for each in saved:
        each.restore()


def collated_singly(loader: Any, seeded: int) -> Iterator[Any]:
    """Yields a batch for each example. The first `seeded` get the same masks and crops wherever they lie."""
    rows = loader.dataset
    examples = rows if isinstance(rows, IterableDataset) else map(rows.__getitem__, range(len(rows)))
    set_seed(0)
    for number, example in enumerate(examples):
        yield loader.collate_fn([example])
        if number < seeded:
            set_seed(0)


def _generators() -> bytes:
    return pickle.dumps([random.getstate(), numpy.random.get_state(), torch.get_rng_state().tolist()])
