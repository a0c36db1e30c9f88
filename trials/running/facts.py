"""What a run's record says of where and on what it ran."""

import hashlib
import platform
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

import numpy
import torch
from torch.utils.data import IterableDataset

from trials.spec import TrialSpec

LIBRARIES = ("torch", "transformers", "accelerate", "datasets", "tokenizers", "peft", "ray")
ROWS_HASHED = 64


def gather_facts(spec: TrialSpec, trainer: Any) -> dict[str, str]:
    device = trainer.args.device
    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "workers": str(spec.workers),
        "host": platform.node(),
        "version.python": platform.python_version(),
        **{f"version.{name}": version(name) for name in LIBRARIES},
        "data_fingerprint": spec.splits.fingerprint if spec.splits else _sampled_fingerprint(trainer),
    }


def _sampled_fingerprint(trainer: Any) -> str:
    """Of a script's own data: the sets' sizes and a spread of rows, since each may be costly to fetch."""
    digest = hashlib.sha256()
    evaluated = trainer.eval_dataset
    for rows in [
        trainer.train_dataset,
        *(evaluated.values() if isinstance(evaluated, dict) else [evaluated]),
    ]:
        if isinstance(rows, IterableDataset) or not hasattr(rows, "__len__"):
            continue
        spread = numpy.linspace(0, len(rows) - 1, min(ROWS_HASHED, len(rows))).round().astype(int)
        digest.update(repr([len(rows), *(_plain(rows[row]) for row in spread.tolist())]).encode())
    return f"sampled-{digest.hexdigest()[:16]}"


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return [(key, _plain(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if hasattr(value, "tolist"):
        return value.tolist()
    return value if isinstance(value, str | bytes | int | float) else type(value).__name__
