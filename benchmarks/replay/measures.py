"""Compares a search with random search under ASHA, over many replayed seeds."""

import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy

from benchmarks.replay.sweep import Sweep
from benchmarks.replay.table import Table
from orchestrator.config.parsing.errors import ConfigErrors, SourceMap
from orchestrator.config.schema.search_space import Space
from orchestrator.config.schema.sections import SchedulerConfig, SearchConfig, SweepConfig
from orchestrator.config.validation.defaults import complete_scheduler, complete_search
from orchestrator.schedulers import make_scheduler
from orchestrator.search.samplers import make_sampler
from orchestrator.search.samplers.observations import Evidence, final_scores

SEEDS, AT_ONCE = 100, (1, 4)
GOAL_SLACK = 0.01  # of the gap between the table's best and median settings
BUDGET_SHARE = 1 / 3  # of the baseline's epochs, after which the test scores are compared
RESAMPLES = 1000


@dataclass(frozen=True)
class Search:
    """Says how to search. What it leaves open takes the product's default."""

    search: SearchConfig = field(default_factory=SearchConfig)
    scheduler: SchedulerConfig = field(default_factory=SchedulerConfig)
    guess: float | None = None  # of the learning rate
    usual_rate: float | None = None
    earlier: Table | None = None  # A cold sweep of this table comes before each sweep.

    def sweep(self, table: Table, seed: int, at_once: int) -> Sweep:
        space = table.space_with(self.guess)
        search = self._completed(space).model_copy(update={"seed": seed})
        sampler = make_sampler(search, space, ".")
        earlier = {}
        if self.earlier is not None:
            before = replace(self, earlier=None).sweep(self.earlier, seed + 2**20, at_once).run()
            earlier[""] = [(trial.params, score) for trial, score in final_scores(before.searcher.trials)]
        sampler.learn_from(Evidence(self.usual_rate, earlier))
        scheduler = make_scheduler(complete_scheduler(self.scheduler, search))
        return Sweep(table, sampler, scheduler, search.max_trials, at_once)

    def _completed(self, space: Space) -> SearchConfig:
        config = SweepConfig.model_construct(parameters=space, search=self.search, scheduler=self.scheduler)
        return complete_search(config, ConfigErrors(SourceMap("", {"": 1})))


BASELINE = Search(
    SearchConfig(method="random", max_trials=20),
    SchedulerConfig(type="asha", grace_epochs=1, reduction_factor=2),
)


@dataclass(frozen=True)
class Figures:
    at_once: int
    speedup: float
    test_gap: float | None  # None if most sweeps had no model by then
    test_gap_noise: float | None  # its standard error, by a bootstrap over the seeds
    reached: float  # the share of the seeds that reached the goal
    goal: float
    baseline_epochs: float
    baseline_speedup: float  # of the baseline's own policy
    best_speedup: float  # of a search that knew the table, and began with the fastest setting


class Baseline:
    def __init__(self, table: Table, at_once: int, seeds: int) -> None:
        self._table, self._at_once, self._seeds = table, at_once, range(seeds)
        self._sweeps = [BASELINE.sweep(table, seed, at_once).run() for seed in self._seeds]
        winners = [each.winner() for each in self._sweeps]
        scores = table.best_scores()
        ends = [scores.min() if each is None else each.validation_score for each in winners]
        self.goal = float(numpy.median(ends) - GOAL_SLACK * (scores.max() - numpy.median(scores)))
        self.epochs = statistics.median(each.spent for each in self._sweeps)

    def compare(self, sweep_of: Callable[[Table, int, int], Sweep]) -> Figures:
        budget = self.epochs * BUDGET_SHARE
        sweeps = [sweep_of(self._table, seed, self._at_once).run(self.goal, budget) for seed in self._seeds]
        gap, noise = _median_gap(_test_scores(sweeps, budget), _test_scores(self._sweeps, math.inf))
        points = (point for curve in self._table.curves for point in curve)
        fastest = min(point.epoch for point in points if point.validation_score >= self.goal)
        return Figures(
            self._at_once,
            self._speedup(sweeps),
            gap,
            noise,
            statistics.fmean(each.epochs_to(self.goal) < math.inf for each in sweeps),
            self.goal,
            self.epochs,
            self._speedup(self._sweeps),
            self.epochs / (fastest * self._at_once),
        )

    def _speedup(self, sweeps: list[Sweep]) -> float:
        """Returns 0 if half of the sweeps never reach the goal."""
        return self.epochs / statistics.median(each.epochs_to(self.goal) for each in sweeps)


def geometric_mean(values: list[float]) -> float:
    return math.prod(values) ** (1 / len(values))


def _test_scores(sweeps: list[Sweep], spent: float) -> numpy.ndarray:
    winners = (each.winner(spent) for each in sweeps)
    scores = numpy.array([math.nan if each is None else each.test_score for each in winners])
    return numpy.where(numpy.isnan(scores), -math.inf, scores)


def _median_gap(ours: numpy.ndarray, theirs: numpy.ndarray) -> tuple[float | None, float | None]:
    rng = numpy.random.default_rng(0)
    with numpy.errstate(invalid="ignore"):
        gap = numpy.median(ours) - numpy.median(theirs)
        medians = [numpy.median(rng.choice(each, (RESAMPLES, len(each))), axis=1) for each in (ours, theirs)]
        noise = numpy.std(medians[0] - medians[1])
    return float(gap) if numpy.isfinite(gap) else None, float(noise) if numpy.isfinite(noise) else None
