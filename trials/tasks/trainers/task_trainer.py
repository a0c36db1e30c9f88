"""Holds what the Trainers of the built-in tasks share."""

from functools import cached_property
from typing import Any

import torch
from transformers import Trainer

from trials.batching.patching import replaced


class TaskTrainer(Trainer):
    def prediction_step(
        self, model: Any, inputs: Any, prediction_loss_only: bool, ignore_keys: list[str] | None = None
    ) -> Any:
        """Evaluates without label smoothing, so that trials which differ in it have comparable losses."""
        with replaced(self, "label_smoother", None):
            return super().prediction_step(model, inputs, prediction_loss_only, ignore_keys)

    def floating_point_ops(self, inputs: Any) -> int:
        """Gives Trainer's estimate, without walking the whole model again at each step."""
        tokens = inputs.get("input_ids")
        return super().floating_point_ops(inputs) if tokens is None else tokens.numel() * self._token_flops

    @cached_property
    def _token_flops(self) -> int:
        return super().floating_point_ops({"input_ids": torch.zeros(1)})
