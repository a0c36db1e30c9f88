"""Stops a trial that is behind the best one, once the forecast of its curve falls short of the best score."""

import itertools
import math
from dataclasses import dataclass, field

import numpy

from orchestrator.config.schema.sections import SchedulerConfig
from orchestrator.schedulers.base import Scheduler

# Curves flatten with the logarithm of the epochs. A trial is taken to go on this much faster than that.
OPTIMISM = 1.5
FLAT_SHARE = 0.3  # of its training, for which a trial's score may stay where it began
MAX_POINTS_INSIDE_EPOCHS = 20


@dataclass
class _Curve:
    epochs: list[float] = field(default_factory=list)
    best: list[float] = field(default_factory=list)  # the best score so far
    losses: list[float] = field(default_factory=list)
    fraction_done: float = 0
    train_loss: float = math.nan

    def forecast(self) -> float:
        """Extends the gain of the last half of its epochs to its end."""
        now = self.epochs[-1]
        since = max(self.epochs[0], now / 2)
        slope = (self.best[-1] - numpy.interp(since, self.epochs, self.best)) / math.log(now / since)
        return float(self.best[-1] - OPTIMISM * slope * math.log(self.fraction_done))


class ForecastScheduler(Scheduler):
    label = "its forecast"

    def __init__(self, config: SchedulerConfig) -> None:
        super().__init__(config)
        self._curves: dict[str, _Curve] = {}

    def on_progress(self, trial: str, fraction_done: float, train_loss: float) -> None:
        curve = self._curves.setdefault(trial, _Curve())
        curve.fraction_done, curve.train_loss = fraction_done, train_loss

    def forget(self, trial: str) -> None:
        self._curves.pop(trial, None)

    def should_stop(self, trial: str, epochs: float, score: float) -> bool:
        own = self._curves.setdefault(trial, _Curve())
        own.epochs.append(epochs)
        own.best.append(max([score, *own.best[-1:]]))
        own.losses.append(own.train_loss)
        # A forecast needs two points, and the trial's length.
        if epochs < self.config.grace_epochs or len(own.epochs) < 2 or not own.fraction_done > 0:
            return False
        rivals = (each for each in self._curves.values() if each.epochs and _covers(each, epochs))
        leader = max(rivals, key=lambda each: each.best[-1])
        if own.best[-1] >= numpy.interp(epochs, leader.epochs, leader.best):
            return False
        # Early scores are mostly noise, and may stay flat while the model learns.
        is_flat = own.best[-1] == own.best[0]
        if is_flat and own.fraction_done < FLAT_SHARE:
            return False
        is_early = epochs <= 1 or (is_flat and own.fraction_done <= 0.5)
        if is_early and own.train_loss < numpy.interp(epochs, leader.epochs, leader.losses):
            return False
        return own.forecast() < leader.best[-1]

    def evaluation_epochs(self) -> list[float]:
        """Returns half the grace, for the first slope, and then its doublings up to the first epoch."""
        grace = self.config.grace_epochs
        doublings = (grace * 2**power for power in range(-1, MAX_POINTS_INSIDE_EPOCHS))
        return list(itertools.takewhile(lambda point: point < 1, doublings)) + [grace] * (grace > 1)


def _covers(curve: _Curve, epochs: float) -> bool:
    """Says whether the curve has a score for this point. A reused trial may lack the early ones."""
    return curve.epochs[0] <= epochs and (curve.epochs[-1] >= epochs or curve.fraction_done >= 1)
