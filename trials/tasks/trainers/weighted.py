"""Trains classifiers with `training.class_weights`."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy
import torch
from torch.nn import functional

from trials.batching.patching import replaced
from trials.tasks.metrics.class_weights import (
    balanced_class_weights,
    balanced_positive_weights,
    named_weights,
)
from trials.tasks.trainers.task_trainer import TaskTrainer


class WeightedTrainer(TaskTrainer, ABC):
    """Weights the training loss by label.

    Args:
        class_weights: "balanced", or weights by the label's name.
        labels: The labels' names, by the model's id.
    """

    def __init__(self, class_weights: str | Mapping[str, float], labels: list[str], **keywords: Any) -> None:
        super().__init__(compute_loss_func=self.weighted_loss, **keywords)
        rows: Any = self.train_dataset
        if isinstance(class_weights, Mapping):
            weights = named_weights(class_weights, labels)
        elif rows is None:  # It only scores a saved model.
            weights = numpy.ones(len(labels))
        else:
            weights = self.balanced(rows.with_format("numpy", ["labels"])[:]["labels"], len(labels))
        self.class_weights = torch.tensor(weights, dtype=torch.float32, device=self.args.device)

    @abstractmethod
    def balanced(self, answers: numpy.ndarray, classes: int) -> numpy.ndarray:
        """Returns the weights that balance the training rows' answers."""

    @abstractmethod
    def weighted_loss(self, outputs: Any, labels: torch.Tensor, num_items_in_batch: Any) -> torch.Tensor:
        """Serves as Trainer's `compute_loss_func`."""

    def prediction_step(
        self, model: Any, inputs: Any, prediction_loss_only: bool, ignore_keys: list[str] | None = None
    ) -> Any:
        """Evaluates without the weights, so that trials which differ in them have comparable losses."""
        with replaced(self, "compute_loss_func", None):
            return super().prediction_step(model, inputs, prediction_loss_only, ignore_keys)


class WeightedClassTrainer(WeightedTrainer):
    """Has the loss of torch's CrossEntropyLoss on the whole batch: a sum, divided by the rows' weights.

    Each micro-batch gets its share of that divisor as `num_items_in_batch`. `count_loss_items` would not do:
    it skips a micro-batch whose weights are 0, and label smoothing still gives those rows a gradient.
    """

    def balanced(self, answers: numpy.ndarray, classes: int) -> numpy.ndarray:
        return balanced_class_weights(answers, classes)

    def get_batch_samples(self, epoch_iterator: Any, num_batches: int, device: torch.device) -> Any:
        batches, _ = super().get_batch_samples(epoch_iterator, num_batches, device)
        total = sum((self.class_weights[each["labels"]].sum() for each in batches), torch.zeros(()))
        # A batch with no weight has no loss, where torch's NaN would pass for divergence.
        return batches, total.where(total > 0, math.inf)

    def weighted_loss(self, outputs: Any, labels: torch.Tensor, num_items_in_batch: Any) -> torch.Tensor:
        smoothing = self.args.label_smoothing_factor
        total = functional.cross_entropy(
            _logits(outputs), labels, self.class_weights, reduction="sum", label_smoothing=smoothing
        )
        return total / num_items_in_batch


class WeightedLabelsTrainer(WeightedTrainer):
    """Has the loss of torch's BCEWithLogitsLoss with `pos_weight`, which is still a mean over the rows."""

    def balanced(self, answers: numpy.ndarray, classes: int) -> numpy.ndarray:
        return balanced_positive_weights(answers)

    def weighted_loss(self, outputs: Any, labels: torch.Tensor, num_items_in_batch: Any) -> torch.Tensor:
        return functional.binary_cross_entropy_with_logits(
            _logits(outputs), labels, pos_weight=self.class_weights
        )


def _logits(outputs: Any) -> torch.Tensor:
    """A model that gets no labels puts its logits first, whether or not it returns a dict."""
    return outputs[0].float()
