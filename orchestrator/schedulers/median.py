"""Stops a trial whose best score is under the median of the others' running means, as Ray Tune does."""

from collections import defaultdict

import numpy

from orchestrator.config.schema.sections import SchedulerConfig
from orchestrator.schedulers.base import Scheduler

MIN_OTHER_TRIALS = 3
MAX_POINTS_INSIDE_EPOCHS = 19


class MedianScheduler(Scheduler):
    label = "the median rule"

    def __init__(self, config: SchedulerConfig) -> None:
        super().__init__(config)
        self._curves: dict[str, dict[float, float]] = defaultdict(dict)

    def should_stop(self, trial: str, epochs: float, score: float) -> bool:
        self._curves[trial][epochs] = score
        others = (curve for other, curve in self._curves.items() if other != trial and max(curve) >= epochs)
        grace = self.config.grace_epochs
        windows = ([each for at, each in curve.items() if grace <= at <= epochs] for curve in others)
        means = [numpy.mean(window) for window in windows if window]
        return len(means) >= MIN_OTHER_TRIALS and bool(
            max(self._curves[trial].values()) < numpy.median(means)
        )

    def evaluation_epochs(self) -> list[float]:
        grace = self.config.grace_epochs
        points = (grace * count for count in range(1, MAX_POINTS_INSIDE_EPOCHS + 1))
        return [point for point in points if point < max(1, 2 * grace)]
