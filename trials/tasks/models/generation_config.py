"""Applies `model.generation` to a model's own generation config, which is saved with it."""

from collections.abc import Mapping
from typing import Any

from trials.errors import SettingError
from trials.tasks.base import Option

GENERATION = Option("model.generation", {}, "GenerationConfig overrides, for tasks that generate text.")
_ONLY_WITH_BEAMS = ("length_penalty", "early_stopping")
_ONLY_WITH_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff")


def set_generation(config: Any, chosen: Mapping[str, Any], max_new_tokens: int) -> None:
    """`max_new_tokens` applies unless a length is chosen."""
    chosen = {name: value for name, value in chosen.items() if value is not None}
    limit = None if "max_length" in chosen else max_new_tokens
    for name, value in ({"max_length": None, "max_new_tokens": limit} | chosen).items():
        setattr(config, name, value)
    # Saving refuses a setting that has no effect, which sweeping num_beams or do_sample leaves behind.
    idle = [] if config.do_sample else list(_ONLY_WITH_SAMPLING)
    for name in idle + ([] if (config.num_beams or 1) > 1 else list(_ONLY_WITH_BEAMS)):
        setattr(config, name, None)
    try:
        config.validate(strict=True)
    except ValueError as error:
        raise SettingError(GENERATION.key, " ".join(str(error).split())) from error
