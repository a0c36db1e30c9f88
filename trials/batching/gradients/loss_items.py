"""Counts what a loss is the mean of."""

from collections.abc import Mapping
from typing import Any

import torch
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from trials.batching.microbatch.batch import IGNORED_LABEL, Batch


def is_encoder_decoder(model: Any) -> bool:
    return bool(getattr(getattr(model, "config", None), "is_encoder_decoder", False))


def predicts_next_token(model: Any) -> bool:
    """Whether the model shifts its labels, so that the first of each row is never predicted."""
    if hasattr(model, "get_base_model"):  # a PEFT wrapper
        model = model.get_base_model()
    if is_encoder_decoder(model):
        return False
    causal_names = set(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values())
    return getattr(model, "loss_type", None) in ("ForCausalLM", "ForConditionalGeneration") or any(
        cls.__name__ in causal_names for cls in type(model).__mro__
    )


def count_labels(inputs: Any, shifted: bool) -> int:
    """Class and token labels that are not ignored, or else the rows."""
    named = inputs if isinstance(inputs, Mapping) else {}
    labels = named.get("shift_labels", named.get("labels"))
    if not isinstance(labels, torch.Tensor) or labels.is_floating_point() or labels.ndim == 0:
        return Batch(inputs).rows
    if shifted and "shift_labels" not in named and labels.ndim > 1:
        labels = labels[..., 1:]
    return int((labels != IGNORED_LABEL).sum())
