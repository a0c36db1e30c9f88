"""Compares two models on the same examples, and decides whether the new one is promoted."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any, Literal

import numpy

from orchestrator.config.schema.sections import RetrainConfig
from trials.spec import Goal

FORMAT = 1
RESAMPLES = 2000
ROUNDING = 1e-12  # 0.91 - 0.90 must reach 0.01
CHALLENGER, CHAMPION, BOTH = "challenger", "champion", "pair of models"

Formula = Callable[[numpy.ndarray], float]


class CannotScore(Exception):
    def __init__(self, who: str, cause: object) -> None:
        super().__init__(f"the {who} cannot be loaded and scored: {cause}")
        self.who, self.cause = who, cause


@dataclass(frozen=True)
class Comparison:
    """Holds both models' scores. The gain is positive if the challenger is better, whatever the goal."""

    metric: str
    rows: int | None  # None if a custom Trainer's test data could not be counted
    challenger: float
    champion: float | None = None
    gain: float | None = None
    gain_low: float | None = None  # A custom Trainer's comparison has no interval.
    gain_high: float | None = None


@dataclass(frozen=True)
class Result:
    decision: Literal["promoted", "kept", "skipped", "rolled_back"]
    reason: str
    version: int | None  # the champion's, afterwards
    sweep: dict[str, Any] | None = None
    comparison: Comparison | None = None

    def as_data(self) -> dict[str, Any]:
        found = self.comparison and {
            name: None if isinstance(value, float) and not math.isfinite(value) else value
            for name, value in asdict(self.comparison).items()
        }
        return {"format": FORMAT} | asdict(self) | {"comparison": found}


def compare(
    metric: str,
    goal: Goal,
    formula: Formula,
    challenger: numpy.ndarray,
    champion: numpy.ndarray | None,
    confidence: float,
) -> Comparison:
    """Scores both models, and gives the gain an interval by a paired percentile bootstrap."""
    count = len(challenger)
    if champion is None:
        return Comparison(metric, count, formula(challenger))
    sign, rng = 1 if goal == "maximize" else -1, numpy.random.default_rng(0)
    resamples = (rng.integers(count, size=count) for _ in range(RESAMPLES))
    gains = [sign * (formula(challenger[rows]) - formula(champion[rows])) for rows in resamples]
    low, high = numpy.quantile(gains, [(1 - confidence) / 2, (1 + confidence) / 2]).tolist()
    new, old = formula(challenger), formula(champion)
    return Comparison(metric, count, new, old, sign * (new - old) + 0.0, low, high)


def without_interval(
    metric: str, goal: Goal, rows: int | None, challenger: float, champion: float | None
) -> Comparison:
    """Compares two scores that come without each example's share, and so cannot be resampled."""
    if champion is None:
        return Comparison(metric, rows, challenger)
    gain = challenger - champion if goal == "maximize" else champion - challenger
    return Comparison(metric, rows, challenger, champion, gain)


def decide(rules: RetrainConfig, goal: Goal, found: Comparison) -> tuple[bool, str]:
    """Returns whether to promote the challenger, and why."""
    rows = "the test data" if found.rows is None else f"{found.rows:,} held-out rows"
    scored = f"the challenger's {found.metric} is {found.challenger:.4g} on {rows}"
    if not math.isfinite(found.challenger):
        return False, scored
    sign = 1 if goal == "maximize" else -1
    if rules.floor is not None and sign * (found.challenger - rules.floor) < -ROUNDING:
        return False, f"{scored}, which is worse than the floor of {rules.floor:g}"
    if found.gain is None:
        return True, f"{scored}, and there is no champion yet"
    interval = "a custom Trainer gives no interval"
    if found.gain_low is not None:
        interval = f"{rules.confidence * 100:g}% interval {found.gain_low:+.4g} to {found.gain_high:+.4g}"
    gained = f"{scored} and the champion's {found.champion:.4g}: a gain of {found.gain:+.4g} ({interval})"
    # A negative min_improvement accepts a small loss for the sake of fresher data.
    tolerated = min(rules.min_improvement, 0)
    if not found.gain >= rules.min_improvement - ROUNDING:
        return False, f"{gained}, short of the {rules.min_improvement:g} that is needed"
    if rules.min_improvement == 0 and found.gain <= ROUNDING:
        return False, f"{gained}, and a tie keeps the champion"
    if rules.require_significance and not (found.gain_low is not None and found.gain_low > tolerated):
        return False, f"{gained}, but the interval is not above {tolerated:g}"
    return True, gained
