"""Plays one sweep of the product's searcher and pruner, with a table's curves in place of training."""

import heapq
import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from benchmarks.replay.table import Point, Table
from orchestrator.ledger import events
from orchestrator.ledger.state import SweepState
from orchestrator.schedulers.base import Scheduler
from orchestrator.schedulers.early_stopping import Pruner
from orchestrator.search.samplers.base import Sampler
from orchestrator.search.searcher import Searcher
from trials.records import Evaluated, Outcome, Progress

EPOCH = 10_000  # examples


@dataclass(frozen=True)
class Result:
    """Holds an evaluation, and the epochs that all trials together had trained by then."""

    spent: float
    trial: str
    point: Point


@dataclass
class Sweep:
    table: Table
    sampler: Sampler
    scheduler: Scheduler
    max_trials: int
    at_once: int
    results: list[Result] = field(default_factory=list)
    spent: float = 0

    def __post_init__(self) -> None:
        self.state = SweepState(config={"metric": {"goal": "maximize"}, "resources": {"workers": 1}})
        self.searcher = Searcher(self.sampler, "maximize", [])
        self._pruner = Pruner(self.scheduler, "maximize")
        # Each running trial's next evaluation, as its time, the trial, the trial's start and its points.
        self._due: list[tuple[float, str, float, list[Point]]] = []

    def run(self, goal: float = math.inf, budget: float = math.inf) -> "Sweep":
        """Runs to the end, or until the epochs to the goal and the winner within the budget are known."""
        now = 0.0
        while True:
            while len(self._due) < self.at_once and self._start(now):
                pass
            if not self._due or (self.spent > budget and self._is_decided(goal, budget)):
                return self
            self.spent += (self._due[0][0] - now) * len(self._due)
            now, trial, began, (point, *later) = heapq.heappop(self._due)
            if outcome := self._evaluate(trial, point, later):
                self._tell(events.TrialEnded(trial, outcome, None))
            else:
                heapq.heappush(self._due, (began + later[0].epoch, trial, began, later))

    def winner(self, spent: float = math.inf) -> Point | None:
        """Returns the best evaluation within these epochs."""
        points = (each.point for each in self._counted() if each.spent <= spent)
        return max(points, key=lambda point: point.validation_score, default=None)

    def epochs_to(self, goal: float) -> float:
        return next((each.spent for each in self._counted() if each.point.validation_score >= goal), math.inf)

    def _counted(self) -> Iterator[Result]:
        """Leaves out the trials that diverged, which cannot win a sweep."""
        return (each for each in self.results if self.state.trials[each.trial].outcome != "diverged")

    def _is_decided(self, goal: float, budget: float) -> bool:
        """Says whether no later divergence can take back a result that counts."""
        spent = max(self.epochs_to(goal), budget)
        return spent < math.inf and all(
            self.state.trials[each.trial].is_finished for each in self.results if each.spent <= spent
        )

    def _start(self, now: float) -> bool:
        if len(self.state.trials) >= self.max_trials or (params := self.searcher.suggest()) is None:
            return False
        trial = f"{len(self.state.trials) + 1:03}"
        self._tell(events.TrialCreated(trial, params, {}, None))
        points = evaluated(self.table.curve(params), self.scheduler.evaluation_epochs())
        heapq.heappush(self._due, (now + points[0].epoch, trial, now, points))
        return True

    def _evaluate(self, trial_id: str, point: Point, later: list[Point]) -> Outcome | None:
        trial, score, examples = (
            self.state.trials[trial_id],
            point.validation_score,
            round(point.epoch * EPOCH),
        )
        if math.isnan(score):
            return "diverged"
        self.results.append(Result(self.spent, trial_id, point))
        done = point.epoch / later[-1].epoch if later else 1
        self._tell(
            events.Reported(
                trial_id, Progress(examples, 0, done, 1, 0, "exact", {"train_loss": point.train_loss})
            )
        )
        record = Evaluated(
            score, examples, not later, score if trial.score is None else max(score, trial.score), EPOCH
        )
        self._tell(events.Reported(trial_id, record))
        if self._pruner.reason_to_stop(trial, record):
            return "stopped_early"
        return None if later else "completed"

    def _tell(self, event: events.TrialEvent) -> None:
        self.state.apply(event)
        self.searcher.observe(self.state.trials[event.trial], event)
        self._pruner.forget_void_scores(self.state.trials[event.trial])


def evaluated(curve: list[Point], inside_epochs: list[float]) -> list[Point]:
    """Returns what a trial would see: the first point to reach each epoch or rung, and a divergence."""
    seen, before = [], 0.0
    for point in curve:
        is_due = int(point.epoch) > int(before) or any(before < each <= point.epoch for each in inside_epochs)
        if is_due or point is curve[-1] or math.isnan(point.validation_score):
            seen.append(point)
        before = point.epoch
    return seen
