"""Hashes settings so that a stored hash still matches under a later release."""

import hashlib
import json
from typing import Any

from orchestrator.config.dotted_keys import flatten
from orchestrator.config.schema.catalog import Catalog
from trials.spec import Affects

# Format 1 hashed these keys even at their defaults. The list is part of that format, and never grows.
_FORMAT_1 = {
    "": "tensorboard",
    "model.": "revision lora lora.rank lora.alpha lora.dropout lora.target_modules",
    "data.": "files hub hub.subset hub.revision loader max_length max_rows validation_fraction test_fraction "
    "seed encoding delimiter decimal max_target_length prefix",
    "training.": "batch_size margin similarity_scale",
    "search.": "seed warm_start learning_rate_scaling reference_batch_size finalists finalist_seeds",
    "scheduler.": "grace_epochs reduction_factor",
    "memory.": "min_batch_size on_oom allow_inexact",
    "resources.": "cpus workers tiers",
    "recovery.": "checkpoint_seconds max_restarts",
    "retrain.": "alias min_improvement confidence require_significance",
}
_ALWAYS_HASHED = {section + name for section, names in _FORMAT_1.items() for name in names.split()}


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def values_affecting(affects: Affects, tree: dict[str, Any], task: str) -> dict[str, Any]:
    """Picks the values to hash, by dotted key. A later release's key counts once it leaves its default."""
    catalog = Catalog(task)
    return {
        key: value
        for key, value in flatten(tree).items()
        if catalog.affects(key) & affects and (key in _ALWAYS_HASHED or not catalog.is_default(key, value))
    }
