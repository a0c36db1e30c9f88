"""Gives the reporter what no callback of a Trainer sees."""

import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trials.training.callbacks.reporter import Reporter, real_metrics
from trials.training.saving.private_trainer import has_own_format
from trials.training.saving.verification import sample_of
from trials.training.saving.weights import save_custom_model, save_weights


class ReportingMixin:
    """Feeds the reporter. It precedes the Trainer's class, so it sees what a custom `evaluate` returns."""

    reporter: Reporter | None = None
    sampled_predictions: Sequence[float] = ()  # They come from the last evaluation.
    last_batch_size: int  # AutoBatchMixin sets it.
    _is_evaluating = False

    def train(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().train(*args, **kwargs)  # type: ignore[misc]
        finally:
            if self.reporter is not None:  # However training ends, its best model is stored and reported.
                self.reporter.outbox.flush()
                if not isinstance(sys.exception(), SystemExit):  # Then the head node would not hear of it.
                    self.reporter.best.store()

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
        loss = super().training_step(model, inputs, num_items_in_batch)  # type: ignore[misc]
        if self.reporter is not None:
            self.reporter.record_batch(self.last_batch_size, loss)
        return loss

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        is_inner, self._is_evaluating = self._is_evaluating, True  # It calls itself for each named set.
        try:
            metrics = super().evaluate(*args, **kwargs)  # type: ignore[misc]
        finally:
            self._is_evaluating = is_inner
        if self.reporter is not None and not is_inner:
            has_other_data = (args[0] if args else kwargs.get("eval_dataset")) is not None
            is_validation = not has_other_data and kwargs.get("metric_key_prefix", "eval") == "eval"
            self.reporter.record_evaluation(real_metrics(metrics), is_validation)
        return metrics

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        began = time.monotonic()
        output = super().evaluation_loop(*args, **kwargs)  # type: ignore[misc]
        if self.reporter is not None and self._is_evaluating:
            self.reporter.record_loop(began, output.num_samples)
        self.sampled_predictions = sample_of(output.predictions)
        return output

    def save_model(self: Any, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        """Saves a checkpoint's weights in the form that this Trainer loads."""
        folder = Path(output_dir or self.args.output_dir)
        if has_own_format(self):
            save_custom_model(self, folder)
        else:
            save_weights(self.model, folder)

    def save_own_way(self, folder: str) -> None:
        super().save_model(folder)  # type: ignore[misc]
