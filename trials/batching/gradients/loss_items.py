"""Describes a Trainer's loss, so that micro-batches can be weighted exactly."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from trials.batching.gradients.cached_losses import cached_losses
from trials.batching.microbatch.batch import IGNORED_LABEL, Batch, Source, count_rows
from trials.batching.private_transformers import on_device
from trials.batching.transfers import host_copy

# A rule says what the loss is a mean over. Any other rule is the name of an input whose entries are counted.
EXAMPLES, TENSOR_ROWS, CUSTOM = "the examples", "the rows of the tensors", "count_loss_items"
SUM = "nothing: it is a sum"
_SHIFTED = "[1:]"  # This suffix leaves out each row's first entry.
_COUNTED = re.compile("label|target|mask|input_ids")
_USUAL = ("labels", "shift_labels", "attention_mask", "input_ids")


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

    def __init__(self, trainer: Any, may_split_itself: bool = False) -> None:
        self.trainer = trainer
        self._encoder_decoder = is_encoder_decoder(trainer.model)
        self._shifts_labels = _predicts_next_token(trainer.model)
        self.has_custom_count = hasattr(trainer, "count_loss_items")
        self.is_cached = hasattr(trainer, "encode_rows")
        if self.is_cached != hasattr(trainer, "loss_from_encodings"):
            raise TypeError("Gradient caching needs both methods: encode_rows and loss_from_encodings.")
        # These get each batch whole, and are told how many rows to run at a time.
        self.self_splitting = cached_losses(trainer) if may_split_itself and not self.is_cached else []

    def batch(self, inputs: Any, source: Source | None = None) -> Batch:
        return Batch(inputs, self._encoder_decoder, source)

    def usual_rule(self, inputs: Any) -> str:
        """Returns the Trainer's custom count, or else the label tokens, or else the examples."""
        if self.has_custom_count:
            return CUSTOM
        named = inputs if isinstance(inputs, Mapping) else {}
        name = "shift_labels" if "shift_labels" in named else "labels"
        if not _is_integer_tensor(named.get(name)):
            return EXAMPLES
        return name + _SHIFTED if self._shifts_labels and name == "labels" and named[name].ndim > 1 else name

    def rules(self, inputs: Any) -> list[str]:
        """Returns the rules that the loss may follow, the likeliest first."""
        if self.has_custom_count or self.is_cached or self.self_splitting:
            return [self.usual_rule(inputs)]
        rules = [self.usual_rule(inputs), EXAMPLES, SUM, TENSOR_ROWS]
        for name, tensor in inputs.items() if isinstance(inputs, Mapping) else ():
            if _is_counted(name, tensor):
                rules += [name, name + _SHIFTED] if tensor.ndim == 2 else [name]
        return list(dict.fromkeys(rules))

    def count(self, rule: str, inputs: Any, examples: int) -> float:
        """Returns the items of the inputs that the loss is a mean over."""
        if rule == CUSTOM:
            return float(self.trainer.count_loss_items(on_device(self.trainer, inputs)))
        if rule == TENSOR_ROWS:
            return count_rows(inputs)
        name = rule.removesuffix(_SHIFTED)
        if rule in (EXAMPLES, SUM) or not isinstance(inputs, Mapping) or inputs.get(name) is None:
            return examples
        items = _is_item(name, inputs[name])
        return int((items if name == rule else items[..., 1:]).sum())

    def row_counts(self, inputs: Any) -> dict[str, list[int]]:
        """Returns each row's items in the other masks and label tensors that the loss may be a mean over."""
        if self.has_custom_count or self.is_cached or not isinstance(inputs, Mapping):
            return {}
        return {
            name: _is_item(name, tensor).reshape(len(tensor), -1).sum(1).tolist()
            for name, tensor in inputs.items()
            if _is_counted(name, tensor) and name not in _USUAL and tensor.numel()
        }

    def shares(self, rule: str, batch: Batch) -> Callable[[Any, int], float]:
        """Returns a function that gives a micro-batch's weight from its inputs and its number of examples."""
        if rule == SUM:
            return lambda inputs, examples: 1
        total = self.count(rule, batch.whole(), batch.rows)
        return lambda inputs, rows: self.count(rule, inputs, rows) / total if total else rows / batch.rows


def is_by_labels(rule: str) -> bool:
    return "label" in rule


def _is_counted(name: Any, value: Any) -> bool:
    return isinstance(name, str) and torch.is_tensor(value) and value.ndim > 0 and bool(_COUNTED.search(name))


def _is_item(name: str, tensor: torch.Tensor) -> torch.Tensor:
    return (host_copy(tensor) if torch.is_tensor(tensor) else tensor) != (
        0 if "mask" in name else IGNORED_LABEL
    )


def _is_integer_tensor(value: Any) -> bool:
    return torch.is_tensor(value) and not value.is_floating_point() and value.ndim > 0
