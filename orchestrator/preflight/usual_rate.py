"""Estimates the learning rate that suits a task and a model, at which the search then begins."""

import statistics
from typing import Any

from orchestrator.config.fingerprint import digest
from orchestrator.config.loader import LoadedConfig
from orchestrator.preflight.inputs import Inputs, at_commit
from trials.tasks import find_task

# The line through BERT-Tiny's best rate and the 5e-5 that is usual for BERT-Base, by their layers' weights.
TINY_WEIGHTS, TINY_RATE, POWER = 4e5, 1e-3, -0.55
MIN_RATE = 1e-5
# Adapters take about ten times the rate of the whole model, but a tiny model's diverge before that.
LORA_FACTOR, MAX_RATE = 10, 3e-3


def usual_rate(loaded: LoadedConfig, inputs: Inputs) -> float | None:
    """Returns None for a model that the user's code builds. Swept models get the geometric mean."""
    from trials.tasks.models.pretrained import load_config

    if loaded.catalog.custom_trainer:
        return None
    models = {digest(each["model"]): each for each in map(loaded.settings, inputs.samples)}.values()
    found = [
        rate_for(load_config(at_commit(each, inputs.commit_of(each))), bool(each.get("model.lora")))
        for each in models
    ]
    rates = [rate for rate in found if rate]
    return statistics.geometric_mean(rates) * find_task(loaded.config.task).rate_factor if rates else None


def rate_for(model_config: Any, has_lora: bool) -> float | None:
    """Returns None if the model's config does not give its width and depth."""
    try:
        config = model_config.get_text_config()
        width, depth = config.hidden_size, config.num_hidden_layers
    except Exception:  # It may have two text models, uneven layers or remote code. A hint fails no sweep.
        return None
    if not (isinstance(width, int) and isinstance(depth, int) and width * depth):
        return None
    rate = max(TINY_RATE * (12 * depth * width**2 / TINY_WEIGHTS) ** POWER, MIN_RATE)
    return min(rate * (LORA_FACTOR if has_lora else 1), MAX_RATE)
