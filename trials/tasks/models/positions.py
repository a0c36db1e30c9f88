"""Finds how many tokens a model can read."""

from typing import Any


def max_tokens(config: Any, model: Any = None) -> int | None:
    """Returns None for a model without a bound. Only a model, even without weights, shows an offset."""
    positions = getattr(config.get_text_config(), "max_position_embeddings", None)
    if not positions or positions < 0:
        return None
    for name, module in () if model is None else model.named_modules():
        if name.endswith("position_embeddings") and getattr(module, "padding_idx", None) is not None:
            # RoBERTa's positions start after its pad token.
            return min(positions, len(module.weight) - module.padding_idx - 1)
    return positions
