"""Asks Ray Tune's ASHA or median rule whether a trial should go on, on examples seen."""

import math
from dataclasses import dataclass
from typing import Any

from ray.tune.schedulers import AsyncHyperBandScheduler, FIFOScheduler, MedianStoppingRule, TrialScheduler

from orchestrator.config.schema.sections import SchedulerConfig
from orchestrator.ledger.state import Trial
from trials.records import Evaluated
from trials.spec import Goal

MAX_EPOCHS = 10_000
MAX_PART_EPOCHS = 20


@dataclass(frozen=True)
class _Entry:
    """Stands for a trial in the rule, over all its restarts, each of which is a new trial to Tune."""

    trial_id: str


class _NoOtherTrials:
    """In place of Tune's controller. With it the median rule never pauses a trial for another's sake."""

    def get_live_trials(self) -> list[Any]:
        return []


class Pruner:
    """Sees only finite scores, so a collapse or a divergence enters no rung."""

    def __init__(self, config: SchedulerConfig, goal: Goal) -> None:
        self._name = {"asha": "ASHA", "median": "the median rule"}.get(config.type)
        self._rule: Any = _rule(config, goal)
        self._epoch_size: int | None = None
        self._reached: dict[_Entry, int] = {}

    def reason_to_stop(self, trial: Trial, evaluated: Evaluated) -> str | None:
        examples, score = evaluated.compare_at, evaluated.score
        entry = _Entry(f"{trial.id}/{trial.shrinks}")
        if trial.repeat_of is not None:  # a finalist's mean needs whole runs
            return None
        # A restarted trial repeats the evaluations since its checkpoint.
        if examples is None or examples <= self._reached.get(entry, 0) or not math.isfinite(score):
            return None
        if entry not in self._reached:
            self._rule.on_trial_add(_NoOtherTrials(), entry)
        self._reached[entry] = examples
        # Where the data's size is swept, the first trial's epoch is the measure for all.
        self._epoch_size = self._epoch_size or evaluated.epoch_size or examples
        result = {"epochs": examples / self._epoch_size, "score": score}
        decision = self._rule.on_trial_result(_NoOtherTrials(), entry, result)
        if decision != TrialScheduler.STOP or evaluated.is_last:
            return None
        return (
            f"{self._name} stopped it after {examples:,} examples, where {score:.4g} was behind other trials"
        )


def part_epochs(config: SchedulerConfig) -> tuple[float, ...]:
    """Where trials are compared between the ends of epochs."""
    if config.type not in ("asha", "median") or config.grace_epochs % 1 == 0:
        return ()
    if config.type == "median":
        points = [config.grace_epochs * count for count in range(1, MAX_PART_EPOCHS)]
        return tuple(point for point in points if point < max(1, 2 * config.grace_epochs) and point % 1)
    points = [config.grace_epochs * config.reduction_factor**power for power in range(MAX_PART_EPOCHS)]
    return tuple(point for point in points if point % 1)


def _rule(config: SchedulerConfig, goal: Goal) -> TrialScheduler:
    shared: dict[str, Any] = {
        "time_attr": "epochs",
        "metric": "score",
        "mode": goal[:3],
        "grace_period": config.grace_epochs,
    }
    if config.type == "asha":
        most = max(MAX_EPOCHS, math.ceil(config.grace_epochs))
        return AsyncHyperBandScheduler(
            **shared, max_t=most, reduction_factor=config.reduction_factor, stop_last_trials=False
        )
    return MedianStoppingRule(**shared) if config.type == "median" else FIFOScheduler()
