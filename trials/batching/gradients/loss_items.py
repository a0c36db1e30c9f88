"""Describes a Trainer's loss, so that micro-batches can be weighted exactly."""

from collections.abc import Mapping
from typing import Any

import torch
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from trials.batching.microbatch.batch import IGNORED_LABEL, Batch
from trials.batching.private_transformers import on_device


def is_encoder_decoder(model: Any) -> bool:
    return bool(getattr(getattr(model, "config", None), "is_encoder_decoder", False))


def _predicts_next_token(model: Any) -> bool:
    """Returns whether the model shifts its labels, so that the first of each row is never predicted."""
    if hasattr(model, "get_base_model"):  # This is a PEFT wrapper.
        model = model.get_base_model()
    if is_encoder_decoder(model):
        return False
    causal_names = set(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values())
    return getattr(model, "loss_type", None) in ("ForCausalLM", "ForConditionalGeneration") or any(
        cls.__name__ in causal_names for cls in type(model).__mro__
    )


class Loss:
    """Counts the items that a Trainer's loss is the mean of, and tells which of the hooks it defines."""

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self._encoder_decoder = is_encoder_decoder(trainer.model)
        self._shifts_labels = _predicts_next_token(trainer.model)
        self.has_custom_count = hasattr(trainer, "count_loss_items")
        self.is_cached = hasattr(trainer, "encode_rows")
        if self.is_cached != hasattr(trainer, "loss_from_encodings"):
            raise TypeError("Gradient caching needs both methods: encode_rows and loss_from_encodings.")

    def batch(self, inputs: Any) -> Batch:
        return Batch(inputs, self._encoder_decoder)

    def count_items(self, inputs: Any) -> float:
        """Returns the Trainer's custom count, or else the labels that are not ignored, or else the rows."""
        if self.has_custom_count:
            return float(self.trainer.count_loss_items(on_device(self.trainer, inputs)))
        named = inputs if isinstance(inputs, Mapping) else {}
        labels = named.get("shift_labels", named.get("labels"))
        if not isinstance(labels, torch.Tensor) or labels.is_floating_point() or labels.ndim == 0:
            return Batch(inputs).rows
        if self._shifts_labels and "shift_labels" not in named and labels.ndim > 1:
            labels = labels[..., 1:]
        return int((labels != IGNORED_LABEL).sum())
