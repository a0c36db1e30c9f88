"""Collects what a run's record says of where and on what it ran."""

import functools
import hashlib
import math
import platform
from collections.abc import Mapping
from enum import Enum
from importlib.metadata import version
from types import NoneType
from typing import Any

import numpy
import torch
from torch.nn.parameter import is_lazy
from torch.utils.data import IterableDataset

from trials.batching.state_snapshot import Snapshot
from trials.snapshot import with_original_paths
from trials.spec import TrialSpec
from trials.tasks.models.hub_kernels import uses_kernels
from trials.training.cpu.kernels import kernels_for

LIBRARIES = ("torch", "transformers", "accelerate", "datasets", "tokenizers", "peft", "ray")
ROWS_HASHED = 64
# For a built-in task, to set one of these to the value that it has anyway changes nothing.
_MAIN_ARGUMENTS = (
    "learning_rate lr_scheduler_type warmup_steps num_train_epochs max_steps weight_decay max_grad_norm "
    "adam_beta1 adam_beta2 adam_epsilon label_smoothing_factor neftune_noise_alpha seed eval_strategy "
    "eval_delay"
)


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def device_kind(device: torch.device) -> str:
    """Returns the key of a device's memory measurements. Some GPUs come in several sizes under one name."""
    if device.type != "cuda":
        return device.type
    return f"{device_name(device)}, {torch.cuda.get_device_properties(device).total_memory // 2**20} MiB"


@functools.cache
def library_versions() -> dict[str, str]:
    return {f"version.{name}": version(name) for name in LIBRARIES}


def run_metadata(spec: TrialSpec, trainer: Any) -> dict[str, str]:
    return {
        "device": device_name(trainer.args.device),
        "kernels": str(uses_kernels(trainer.model)).lower(),
        "cpu_kernels": " ".join(kernels_for(spec)) or "stock",
        "model_parameters": str(deployed_parameters(trainer.model)),
        "workers": str(spec.workers),
        "host": platform.node(),
        "version.python": platform.python_version(),
        **library_versions(),
        "data_fingerprint": spec.splits.fingerprint if spec.splits else _sampled_fingerprint(trainer),
    }


def deployed_parameters(model: torch.nn.Module) -> int:
    """Counts the parameters once adapters are merged, and copied heads have replaced the originals."""
    added = tuple(
        f"{path}.{layer}."
        for path, module in model.named_modules()
        for layer in getattr(module, "adapter_layer_names", ())
    )
    kept = (each for name, each in model.named_parameters() if not (name.startswith(added) or is_lazy(each)))
    # A 4-bit weight is stored packed, and its state has the true shape.
    return sum(math.prod((getattr(each, "quant_state", None) or each).shape) for each in kept)


def main_arguments(args: Any) -> dict[str, Any]:
    values = {name: getattr(args, name, None) for name in _MAIN_ARGUMENTS.split()}
    values = {name: each.value if isinstance(each, Enum) else each for name, each in values.items()}
    # A script may have given any object, which the ledger could not store.
    return {name: each for name, each in values.items() if type(each) in (int, float, str, NoneType)}


def data_sets(data: Any) -> list[Any]:
    """Lists the sets, of which a dict has several. The Trainer of sentence-transformers trains on one too."""
    return list(data.values()) if isinstance(data, dict) else [] if data is None else [data]


def _sampled_fingerprint(trainer: Any) -> str:
    """Hashes a script's data by the sets' sizes and a spread of rows, since each may be costly to fetch."""
    sets = [*data_sets(trainer.train_dataset), *data_sets(trainer.eval_dataset)]
    sized = [rows for rows in sets if hasattr(rows, "__len__") and not isinstance(rows, IterableDataset)]
    random_state = Snapshot(trainer.args.device)
    samples = [_hash_rows(rows) for rows in sized]
    # Rows that are sampled at random as they are fetched would differ after a restart too.
    found = [
        (len(rows), each == _hash_rows(rows) and each) for rows, each in zip(sized, samples, strict=True)
    ]
    random_state.restore()
    return f"sampled-{hashlib.sha256(repr(found).encode()).hexdigest()[:16]}"


def _hash_rows(rows: Any) -> str:
    digest = hashlib.sha256()
    for row in numpy.linspace(0, len(rows) - 1, min(ROWS_HASHED, len(rows))).round().astype(int).tolist():
        digest.update(repr(plain(rows[row])).encode())
    return digest.hexdigest()


def plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return [(key, plain(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, str):  # A row may hold the path of its image, which differs from node to node.
        return with_original_paths(value)
    return value if isinstance(value, bytes | int | float) else type(value).__name__
