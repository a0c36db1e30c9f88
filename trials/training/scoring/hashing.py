"""Hashes a custom Trainer's data as its model gets it, wherever the data has come from."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import is_dataclass
from itertools import islice
from typing import Any

import numpy
import torch
from torch.utils.data import IterableDataset
from transformers.trainer_utils import has_length

from trials.batching.microbatch.batch import tensors_in
from trials.scoring.evaluation import Examples
from trials.snapshot import with_original_paths
from trials.training.outcomes import print_traceback
from trials.training.random_data import collated_singly

MAX_EXAMPLES = 2000


def hash_of(value: Any) -> str:
    return _combined(_bytes_in(value))


def first_examples(loader: Any, label_keys: Iterable[str]) -> Examples | None:
    """Returns None if the loader's examples cannot be collated one by one."""
    keys, inputs, labels, has_ids = {*label_keys, "label", "labels"}, [], [], False
    try:
        for batch in islice(collated_singly(loader, MAX_EXAMPLES), MAX_EXAMPLES):
            given = {key: each for key, each in batch.items() if key not in keys}
            inputs.append(hash_of(given))
            labels.append(hash_of([batch[key] for key in sorted(keys) if key in batch]))
            has_ids = has_ids or not all(each.is_floating_point() for each in tensors_in(given))
    except Exception:
        print_traceback()
        return None
    return Examples(len(loader.dataset) if has_length(loader.dataset) else None, inputs, labels, has_ids)


def hash_of_all(loaders: list[Any]) -> str | None:
    """Returns None if an example may have been missed. A stream may have no end."""
    try:
        if any(isinstance(each.dataset, IterableDataset) for each in loaders):
            return None
        return hash_of([_combined(_bytes_in(collated_singly(each, MAX_EXAMPLES))) for each in loaders])
    except Exception:
        print_traceback()
        return None


def _combined(parts: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(b"%d:" % len(part) + part)
    return digest.hexdigest()[:16]


def _bytes_in(value: Any) -> Iterator[bytes]:
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu().to_dense()
        value = (value.float() if value.dtype == torch.bfloat16 else value).numpy()
    if is_dataclass(value):
        value = vars(value)
    if isinstance(value, numpy.ndarray) and value.dtype != object:
        yield from (repr(value.shape).encode(), value.tobytes())
    elif isinstance(value, Mapping):
        yield from _bytes_in(sorted(value.items(), key=lambda item: str(item[0])))
    elif isinstance(value, list | tuple | numpy.ndarray | Iterator):
        for item in value:
            yield from _bytes_in(item)
        yield b"end"
    else:  # An object that shows only its address gives a new hash each time, which errs on the safe side.
        yield with_original_paths(repr(value)).encode()
