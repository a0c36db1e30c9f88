"""Holds what samplers know of the trials, and estimates the final score of one that was cut short."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

from orchestrator.config.schema.search_space import Params
from orchestrator.ledger import events
from orchestrator.ledger.state import Trial
from trials.records import Evaluated, Outcome, Started
from trials.spec import Goal

# These are settings with their expected final scores, of which higher is better. None is no result.
SweepScores = Sequence[tuple[Params, float | None]]


@dataclass(frozen=True)
class Evidence:
    """Holds what a sweep knew when it began. The ledger stores it, so that a resume knows no more."""

    learning_rate: float | None = None  # that is usual for the task and the model
    earlier: dict[str, SweepScores] = field(default_factory=dict)  # by sweep, newest first
    scripts_data: str | None = None  # This fingerprint tells a later sweep whether it is a repeat.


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

    def update(self, trial: Trial, event: events.TrialEvent, goal: Goal) -> None:
        """Takes in an event that has been applied to the trial."""
        match event:
            case events.Reported(record=Started()) if trial.score is None:
                # Scores at a batch size that the trial has given up count no more.
                self.score, self.curve = None, {}
            case events.Reported(record=Evaluated() as evaluated) if trial.score is not None:
                self.add_score(trial.score if goal == "maximize" else -trial.score, evaluated.compare_at)
            case events.TrialEnded() if trial.is_finished:
                self.outcome = trial.outcome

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


def final_scores(trials: Sequence[Observation]) -> list[tuple[Observation, float | None]]:
    """Pairs each trial that teaches something with its expected final score, or None if it had no result."""
    scored = [each for each in trials if each.is_comparable]
    failed = [(each, None) for each in trials if each.has_no_result]
    return [*zip(scored, extrapolated_scores(scored), strict=True), *failed]
