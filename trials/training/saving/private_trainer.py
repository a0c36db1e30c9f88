"""Reads the private names that tell how a Trainer saves and loads, and which weights were loaded."""

from pathlib import Path
from typing import Any

from transformers import Trainer
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.modeling_utils import LoadStateDictConfig


def has_own_saving(trainer: Any) -> bool:
    return _overrides(trainer, "_save") or _overrides(trainer, "save_model")


def has_own_format(trainer: Any) -> bool:
    """Returns whether it both writes and reads models in its own way, as sentence-transformers does."""
    return has_own_saving(trainer) and _overrides(trainer, "_load_from_checkpoint")


def is_from_checkpoint(parameter: Any) -> bool:
    """Returns whether `from_pretrained` has loaded or tied the parameter, and not initialised it."""
    return getattr(parameter, "_is_hf_initialized", False)


def load_published(model: Any, files: list[Path]) -> None:
    """Loads weights that have their published names, as `from_pretrained` does, into a model that exists."""
    mapping: Any = getattr(model, "_weight_conversions", None) or get_model_conversion_mapping(model)
    config = LoadStateDictConfig(weight_mapping=mapping, device_map={"": model.device})
    model._load_pretrained_model(model, None, list(map(str, files)), config)
    model.tie_weights()  # The loaded parameters have taken the place of the tied ones.


def _overrides(trainer: Any, name: str) -> bool:
    theirs = (each for each in type(trainer).__mro__ if not each.__module__.startswith("trials."))
    return any(name in vars(each) for each in theirs if each is not Trainer)
