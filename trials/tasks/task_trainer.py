"""Holds what the Trainers of the built-in tasks share."""

from typing import Any

from transformers import Trainer

from trials.batching.patching import replaced


class TaskTrainer(Trainer):
    def prediction_step(
        self, model: Any, inputs: Any, prediction_loss_only: bool, ignore_keys: list[str] | None = None
    ) -> Any:
        """Evaluates without label smoothing, so that trials which differ in it have comparable losses."""
        with replaced(self, "label_smoother", None):
            return super().prediction_step(model, inputs, prediction_loss_only, ignore_keys)
