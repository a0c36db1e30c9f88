"""Holds what samplers know of the trials, and estimates the final score of one that was cut short."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

from orchestrator.config.schema.search_space import Params
from trials.records import Outcome


@dataclass(eq=False)
class Observation:
    """Describes one trial. Its scores are negated for a goal of minimize, so that higher is better."""

    params: Params
    outcome: Outcome | None = None
    score: float | None = None
    curve: dict[int, float] = field(default_factory=dict)  # the best so far, where trials are compared

    @property
    def is_infeasible(self) -> bool:
        return self.outcome in ("collapsed", "diverged")

    @property
    def has_no_result(self) -> bool:
        return self.is_infeasible or self.outcome == "failed"

    @property
    def is_comparable(self) -> bool:
        # A running trial's score says little before the first point at which trials are compared.
        return self.score is not None and not self.has_no_result and bool(self.outcome or self.curve)

    @property
    def length(self) -> tuple[float, float]:
        """Returns the steps and epochs of its whole training, as far as that is swept."""
        return self.params.get("training.max_steps") or 0, self.params.get("training.num_train_epochs") or 0

    @property
    def reached(self) -> int:
        return next(reversed(self.curve), 0)

    def add_score(self, best: float, examples: int | None) -> None:
        self.score = best
        if examples is not None:
            while self.curve and self.reached >= examples:  # it has restarted
                self.curve.popitem()
            self.curve[examples] = best


def extrapolated_scores(scored: Sequence[Observation]) -> list[float]:
    """Adds to a stopped or running trial's score what others, no longer than it, gained from there on."""
    finals = [each.score or 0 for each in scored]
    for at, trial in sorted(enumerate(scored), key=lambda pair: -pair[1].reached):
        point = trial.reached
        gains = [
            final - other.curve[point]
            for final, other in zip(finals, scored, strict=True)
            if point in other.curve and other.reached > point and other.length <= trial.length
        ]
        if gains and trial.outcome != "completed":
            finals[at] = max(finals[at], trial.curve[point] + statistics.median(gains))
    return finals
