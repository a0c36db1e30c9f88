"""Defines a metric by its per-example statistics, so that any resample of the examples has a score too."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy

from trials.spec import Goal

# This column of `encode` holds, as text, what a prediction is scored against.
REFERENCE = "reference"


@dataclass(frozen=True)
class Metric:
    """Scores a set of examples in two steps.

    Args:
        goal: Whether to maximize or minimize the score.
        statistics: Maps what the task decodes, usually the answers and the predictions, to a number or a row
            of numbers for each example. With None, the rows are those of `Task.example_losses`.
        aggregate: Maps an array of those rows to the score. It runs thousands of times in a bootstrap.
    """

    goal: Goal
    statistics: Callable[..., Any] | None
    aggregate: Callable[[numpy.ndarray], Any] = numpy.mean

    def __call__(self, *decoded: Any) -> float:
        assert self.statistics is not None
        return self.score(self.statistics(*decoded))

    def score(self, statistics: Any) -> float:
        return float(self.aggregate(numpy.asarray(statistics)))


def paired(answers: Any, predictions: Any) -> numpy.ndarray:
    """Keeps both values of each example, for a metric that is no function of sums."""
    return numpy.column_stack([answers, predictions])
