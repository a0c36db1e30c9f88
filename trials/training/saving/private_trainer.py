"""Reads the private names that tell how a Trainer saves and loads, and which weights were loaded."""

from typing import Any

from transformers import Trainer


def has_own_saving(trainer: Any) -> bool:
    return _overrides(trainer, "_save") or _overrides(trainer, "save_model")


def has_own_format(trainer: Any) -> bool:
    """Returns whether it both writes and reads models in its own way, as sentence-transformers does."""
    return has_own_saving(trainer) and _overrides(trainer, "_load_from_checkpoint")


def is_from_checkpoint(parameter: Any) -> bool:
    """Returns whether `from_pretrained` has loaded or tied the parameter, and not initialised it."""
    return getattr(parameter, "_is_hf_initialized", False)


def _overrides(trainer: Any, name: str) -> bool:
    theirs = (each for each in type(trainer).__mro__ if not each.__module__.startswith("trials."))
    return any(name in vars(each) for each in theirs if each is not Trainer)
