"""Hides the evaluations that a sweep adds from the training, through two private methods of Trainer."""

from typing import Any

from transformers import EarlyStoppingCallback

from trials.batching.patching import replaced
from trials.training.random_data import draws_undone


class AddedEvaluationMixin:
    """Keeps them from changing later draws, using up patience, or moving a plateau schedule."""

    state: Any
    callback_handler: Any
    reporter: Any

    @property
    def is_evaluation_added(self) -> bool:
        """Says whether only the sweep has asked for this step's evaluation."""
        return self.reporter is not None and self.reporter.added_step == self.state.global_step

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        evaluate, handler = super().evaluate, self.callback_handler  # type: ignore[misc]
        if not self.is_evaluation_added:
            return evaluate(*args, **kwargs)
        others = [each for each in handler.callbacks if not isinstance(each, EarlyStoppingCallback)]
        with draws_undone(self), replaced(handler, "callbacks", others):
            return evaluate(*args, **kwargs)

    def _evaluate(self, trial: Any, ignore_keys_for_eval: Any, skip_scheduler: bool = False) -> Any:
        evaluate = super()._evaluate  # type: ignore[misc]
        if skip_scheduler or self.is_evaluation_added:
            return evaluate(trial, ignore_keys_for_eval, skip_scheduler=True)
        return evaluate(trial, ignore_keys_for_eval)

    def _determine_best_metric(self, *args: Any, **kwargs: Any) -> bool:
        return not self.is_evaluation_added and super()._determine_best_metric(*args, **kwargs)  # type: ignore[misc]
