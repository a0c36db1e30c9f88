"""Trains on labels by token, and scores predictions against references that were never truncated.

A reference travels with its row, so that it meets its prediction in any order and any micro-batches.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import DataCollatorForSeq2Seq

from trials.batching.patching import replaced
from trials.tasks.metrics.base import REFERENCE
from trials.tasks.metrics.losses import IGNORED_LABEL
from trials.tasks.trainers.task_trainer import TaskTrainer


class TokenLossTrainer(TaskTrainer):
    ignores_padded_outputs = True  # Its metrics read no output at a padded position, so evaluation may trim.

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        has_labels = (inputs["labels"] != IGNORED_LABEL).any()
        inputs = {name: value for name, value in inputs.items() if name != REFERENCE}
        # It smooths after the forward pass, as Trainer would keep the labels from a decoder that reads them.
        with replaced(self, "label_smoother", None):
            loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
        if self.label_smoother is not None:
            loss = self.label_smoother(outputs, inputs["labels"], num_items_in_batch=num_items_in_batch)
        # A mean over no labels is NaN, which would pass for divergence.
        loss = torch.where(has_labels, loss, 0.0)
        return (loss, outputs) if return_outputs else loss

    def prediction_step(
        self, model: Any, inputs: Any, prediction_loss_only: bool, ignore_keys: list[str] | None = None
    ) -> Any:
        loss, predictions, labels = super().prediction_step(model, inputs, prediction_loss_only, ignore_keys)
        if REFERENCE in inputs and not prediction_loss_only:
            labels = as_tensor(inputs[REFERENCE])
        return loss, predictions, labels


def token_collator(tokenizer: Any) -> Callable[[list[dict[str, Any]]], dict[str, Any]]:
    """Pads the labels as given. The stock one for language models masks each eos that is also the pad."""
    return partial(_collate, DataCollatorForSeq2Seq(tokenizer))


def as_tensor(references: list[str]) -> torch.Tensor:
    """Returns their bytes, because Trainer gathers only tensors."""
    rows = [torch.tensor(list(text.encode()), dtype=torch.int16) for text in references]
    return pad_sequence(rows, batch_first=True, padding_value=IGNORED_LABEL)


def as_texts(rows: numpy.ndarray) -> list[str]:
    """Undoes `as_tensor`, once Trainer has gathered the rows."""
    return [row[row != IGNORED_LABEL].astype(numpy.uint8).tobytes().decode() for row in rows]


def _collate(pad: Callable[[Any], Any], rows: list[dict[str, Any]]) -> dict[str, Any]:
    batch = dict(pad([{name: value for name, value in row.items() if name != REFERENCE} for row in rows]))
    if REFERENCE in rows[0]:
        batch[REFERENCE] = [row[REFERENCE] for row in rows]
    return batch
