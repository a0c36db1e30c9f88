"""Puts to the scheduler only the scores by which trials can be compared, on examples seen."""

import math

from orchestrator.ledger.state import RANKED_OUTCOMES, Trial
from orchestrator.schedulers.base import Scheduler
from trials.records import Evaluated
from trials.spec import Goal


class Pruner:
    def __init__(self, scheduler: Scheduler, goal: Goal) -> None:
        self._scheduler = scheduler
        self._sign = 1 if goal == "maximize" else -1
        self._epoch_size: int | None = None
        self._reached: dict[str, int] = {}

    def forget_void_scores(self, trial: Trial) -> None:
        """Withdraws the scores that can no longer win, so that they stop no other trial."""
        is_void = trial.is_finished and trial.outcome not in RANKED_OUTCOMES
        for shrinks in range(trial.shrinks + is_void):
            self._scheduler.forget(f"{trial.id}/{shrinks}")

    def reason_to_stop(self, trial: Trial, evaluated: Evaluated) -> str | None:
        key, examples, score = f"{trial.id}/{trial.shrinks}", evaluated.compare_at, evaluated.score
        # A restarted trial repeats the evaluations since its checkpoint.
        if examples is None or examples <= self._reached.get(key, 0) or not math.isfinite(score):
            return None
        self._reached[key] = examples
        # Where the data's size is swept, the first trial's epoch is the measure for all.
        self._epoch_size = self._epoch_size or evaluated.epoch_size or examples
        self._scheduler.on_progress(key, trial.fraction_done, trial.train_loss)
        is_weak = self._scheduler.should_stop(key, examples / self._epoch_size, self._sign * score)
        if not is_weak or evaluated.is_last:
            return None
        label = self._scheduler.label
        return f"{label} stopped it after {examples:,} examples, where {score:.4g} was behind other trials"
