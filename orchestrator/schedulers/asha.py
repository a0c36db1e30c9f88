"""Stops trials by asynchronous successive halving (ASHA), with the decisions of Ray Tune's."""

import itertools
from collections import defaultdict

import numpy

from orchestrator.config.schema.sections import SchedulerConfig
from orchestrator.schedulers.base import Scheduler

MAX_RUNGS_INSIDE_EPOCHS = 20


class AshaScheduler(Scheduler):
    label = "ASHA"

    def __init__(self, config: SchedulerConfig) -> None:
        super().__init__(config)
        self._rungs: dict[int, dict[str, float]] = defaultdict(dict)

    def should_stop(self, trial: str, epochs: float, score: float) -> bool:
        reached = next(rung for rung in itertools.count() if self._epochs_at(rung) > epochs) - 1
        scores = self._rungs[reached]
        if reached < 0 or trial in scores:
            return False
        others, scores[trial] = list(scores.values()), score
        percentile = (1 - 1 / self.config.reduction_factor) * 100
        return bool(others and score < numpy.percentile(others, percentile))

    def evaluation_epochs(self) -> list[float]:
        is_whole = self.config.grace_epochs % 1 == 0
        return [] if is_whole else [self._epochs_at(rung) for rung in range(MAX_RUNGS_INSIDE_EPOCHS)]

    def _epochs_at(self, rung: int) -> float:
        return self.config.grace_epochs * self.config.reduction_factor**rung
