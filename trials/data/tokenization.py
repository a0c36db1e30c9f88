"""Tokenizes a sweep's splits once for each distinct setting, whichever trial needs it first."""

import hashlib
import json
from pathlib import Path
from typing import Any

import numpy
from datasets import Dataset
from filelock import FileLock

from trials.data.loading import open_split
from trials.data.tokenized_rows import TokenizedRows
from trials.spec import Splits
from trials.tasks.base import Task


def tokenized_split(splits: Splits, name: str, task: Task) -> Dataset:
    """Returns a memory-mapped split as the model's inputs. `data.max_rows` limits the training split."""
    data = dict(task.settings["data"])
    if name != "train":
        data["max_rows"] = None
    tokenizer = task.tokenizer.name_or_path, *map(task.settings.get, ("model.revision", "model.tokenizer"))
    setting = json.dumps([type(task).__name__, tokenizer, data, task.labels], sort_keys=True, default=str)
    digest = hashlib.sha256(setting.encode()).hexdigest()[:16]
    path = Path(splits.directory, f"{name}-tokens-{digest}.arrow")
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            rows = _sample(open_split(splits, name), data["max_rows"], data["seed"])
            # `map` writes to a temporary file and renames it, so a killed trial leaves no torn one.
            rows.map(
                task.encode_split,
                fn_kwargs={"labels": splits.labels},
                batched=True,
                remove_columns=rows.column_names,
                cache_file_name=str(path),
                new_fingerprint=digest,
            )
    return TokenizedRows.from_file(str(path))


def _sample(rows: Any, max_rows: int | None, seed: int) -> Any:
    """Samples rows. A larger sample holds every smaller one, so sweeping its size changes nothing else."""
    if max_rows is None or max_rows >= len(rows):
        return rows
    return rows.select(numpy.sort(numpy.random.default_rng(seed).permutation(len(rows))[:max_rows]))
