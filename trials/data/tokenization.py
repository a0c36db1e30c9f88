"""Tokenizes a sweep's splits once for each distinct setting, whichever trial needs it first."""

import hashlib
import json
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy
from datasets import Dataset
from filelock import FileLock

from trials.data.loading import open_split
from trials.data.tokenized_rows import TokenizedRows
from trials.errors import InputError, SettingError
from trials.spec import Splits
from trials.tasks.base import Task
from trials.tasks.heads.base import Columns


def tokenized_splits(splits: Splits, names: Iterable[str], task: Task) -> dict[str, Dataset]:
    """Returns those of the named splits that there are, as the task gives them to its Trainer."""
    found = {name: tokenized_split(splits, name, task) for name in names if name in splits.rows}
    return task.review_splits(found)


def tokenized_split(splits: Splits, name: str, task: Task) -> Dataset:
    """Returns a memory-mapped split as the model's inputs. `data.max_rows` limits the training split."""
    data = dict(task.settings["data"])
    if name != "train":
        data["max_rows"] = None
    tokenizer = task.tokenizer.name_or_path, *map(task.settings.get, ("model.revision", "model.tokenizer"))
    decisive = [type(task).__name__, tokenizer, task.tokenizer.chat_template, data, task.labels]
    setting = json.dumps(decisive, sort_keys=True, default=str)
    digest = hashlib.sha256(setting.encode()).hexdigest()[:16]
    path = Path(splits.directory, f"{name}-tokens-{digest}.arrow")
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            rows = open_split(splits, name)
            places = _sample(len(rows), data["max_rows"], data["seed"])
            rows = rows if len(places) == len(rows) else rows.select(places)
            # `map` writes to a temporary file and renames it, so a killed trial leaves no torn one.
            rows.map(
                partial(_encode, task, splits.labels, name, places),
                with_indices=True,
                batched=True,
                remove_columns=rows.column_names,
                cache_file_name=str(path),
                new_fingerprint=digest,
            )
    return TokenizedRows.from_file(str(path))


def _encode(task: Task, labels: list[str], split: str, places: Any, rows: Columns, indices: Any) -> Columns:
    """If the task refuses a batch, it finds the row that is to blame."""
    try:
        return task.encode_for_trials(rows, labels)
    except InputError:
        for at, index in enumerate(indices):
            try:
                task.encode_for_trials({role: cells[at : at + 1] for role, cells in rows.items()}, labels)
            except InputError as error:
                raise SettingError(
                    "data", f"row {places[index] + 1:,} of the {split} split: {error}"
                ) from None
        raise


def _sample(count: int, max_rows: int | None, seed: int) -> Any:
    """Samples rows. A larger sample holds every smaller one, so sweeping its size changes nothing else."""
    if max_rows is None or max_rows >= count:
        return range(count)
    return numpy.sort(numpy.random.default_rng(seed).permutation(count)[:max_rows])
