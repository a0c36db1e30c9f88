"""Trains a model to predict the next token, whether or not its own loss shifts the labels."""

import math
from itertools import islice
from typing import Any

import torch
from torch.nn import functional

from trials.errors import InputError
from trials.tasks.metrics.losses import IGNORED_LABEL
from trials.tasks.trainers.token_loss import TokenLossTrainer

PREFIX = 3  # The check reads this many tokens, and as many again that vary.
# Later tokens may move earlier logits by this share of what they move their own, through rounding alone.
ROUNDING, ROUNDING_IN_FLOAT32 = 0.05, 1e-4


class NextTokenTrainer(TokenLossTrainer):
    """Tries the model on a few tokens, since no config says how it attends or where it expects labels."""

    model: Any
    processing_class: Any

    def __init__(self, **keywords: Any) -> None:
        super().__init__(**keywords)
        tokenizer, was_training = self.processing_class, self.model.training
        special = tokenizer.all_special_ids
        words = (token for token in reversed(range(tokenizer.vocab_size)) if token not in special)
        ids = list(islice(words, 3 * PREFIX))
        one, other = ids[: 2 * PREFIX], ids[:PREFIX] + ids[2 * PREFIX :]
        self.model.eval()
        for padding in (0, 1):  # Attention often takes another path without it.
            self._check_causality(self._forward(one, padding).logits, self._forward(other, padding).logits)
        self._shifts_labels = self._ignores_first_label(one)
        self.model.train(was_training)

    def loss_and_outputs(self, model: Any, inputs: Any, num_items_in_batch: Any) -> tuple[Any, Any]:
        labels = inputs["labels"]
        following = functional.pad(labels[:, 1:], (0, 1), value=IGNORED_LABEL)
        if self.label_smoother is None:
            inputs = inputs | {"labels": labels if self._shifts_labels else following}
            return super().loss_and_outputs(model, inputs, num_items_in_batch)
        outputs = model(**{name: value for name, value in inputs.items() if name != "labels"})
        return self.label_smoother(outputs, following, num_items_in_batch=num_items_in_batch), outputs

    def prediction_step(
        self, model: Any, inputs: Any, prediction_loss_only: bool, ignore_keys: list[str] | None = None
    ) -> Any:
        """Leaves the loss to the metrics, because a model's own may hold other terms, such as a router's."""
        loss, logits, labels = super().prediction_step(model, inputs, prediction_loss_only, ignore_keys)
        return loss if prediction_loss_only else None, logits, labels

    def _check_causality(self, one: torch.Tensor, other: torch.Tensor) -> None:
        moved = (one.float() - other.float())[0, : 2 * PREFIX].abs()
        is_float32 = one.dtype == torch.float32 and one.is_cpu and self.accelerator.mixed_precision == "no"
        if moved[:PREFIX].max() > moved.max() * (ROUNDING_IN_FLOAT32 if is_float32 else ROUNDING):
            raise InputError(
                f"model.name: this {self.model.config.model_type} model attends to later tokens, so it would "
                "see those that it must predict. Choose a decoder, or make it causal under model.config"
            )

    def _ignores_first_label(self, ids: list[int]) -> bool:
        """A loss that shifts never reads it. Any other tells the likeliest token from the least likely."""
        logits = self._forward(ids).logits[0, 0]
        firsts = int(logits.argmax()), int(logits.nan_to_num(neginf=0).argmin())
        one, other = (float(self._forward(ids, labels=[first, *ids[1:]]).loss) for first in firsts)
        return math.isclose(one, other, abs_tol=float(logits.max() - logits.median()) / (10 * len(ids)))

    @torch.no_grad()
    def _forward(self, ids: list[int], padding: int = 0, **others: list[int]) -> Any:
        device, pad = self.args.device, self.processing_class.pad_token_id
        row = {"input_ids": ids + [pad] * padding, "attention_mask": [1] * len(ids) + [0] * padding} | others
        inputs = {name: torch.tensor([values], device=device) for name, values in row.items()}
        # Reformer hashes at random, even in evaluation.
        same_draws = torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type)
        with same_draws, self.accelerator.autocast():
            return self.model(**inputs, return_dict=True)
