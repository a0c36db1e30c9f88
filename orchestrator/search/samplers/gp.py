"""Optuna's Gaussian process, which also learns from trials that were stopped or are still running."""

import warnings
from collections.abc import Sequence

import optuna
from scipy.stats import norm, rankdata
from threadpoolctl import threadpool_limits

from orchestrator.config.schema.search_space import Params
from orchestrator.search.samplers.distributions import Distributions
from orchestrator.search.samplers.observations import Observation, extrapolated_scores

MIN_SCORES, MAX_SCORES_AWAITED = 2, 10


class GaussianProcess:
    def __init__(self, axes: Distributions, sweep_seed: int) -> None:
        self._axes = axes
        with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
            sampler = optuna.samplers.QMCSampler(scramble=True, seed=sweep_seed)
        self._sobol = optuna.create_study(sampler=sampler)
        self._sobol.tell(self._sobol.ask(axes.distributions), 0)  # it takes its space from a first trial
        self._sobol_points: list[Params] = []

    def draw(self, trials: Sequence[Observation], seed: int) -> Params | None:
        """None if the process cannot be fitted."""
        axes = self._axes
        # With no mark where a trial has failed, every later draw would go to that unknown place.
        barren = [each for each in trials if each.has_no_result]
        scored = [each for each in trials if each.is_comparable]
        awaited = min(max(MIN_SCORES, len(axes.distributions)), MAX_SCORES_AWAITED)
        # By rank, so that one perplexity of a million does not flatten all the others.
        ranks = rankdata([*extrapolated_scores(scored), *[float("-inf")] * len(barren)])
        if not scored or len(ranks) < awaited or ranks.min() == ranks.max():
            return self._evenly_spread(len(trials))
        # A key that a trial lacks is entered at random, so that it is seen to make no difference there.
        study = optuna.create_study(direction="maximize", sampler=optuna.samplers.RandomSampler(seed))
        for trial, value in zip([*scored, *barren], norm.ppf((ranks - 0.5) / len(ranks)), strict=True):
            study.tell(self._entered(study, trial.params), float(value))
        for trial in trials:
            if trial.outcome is None and not trial.is_comparable:
                self._entered(study, trial.params)
        study.sampler = optuna.samplers.GPSampler(seed=seed, n_startup_trials=0)
        try:
            with threadpool_limits(1):  # the other cores are the trials'
                return axes.draw(study.ask(axes.distributions))
        except RuntimeError:  # torch's, when running trials lie too close for a Cholesky factor
            return None

    def _entered(self, study: optuna.Study, params: Params) -> optuna.Trial:
        study.enqueue_trial(self._axes.places(params))
        return study.ask(self._axes.distributions)

    def _evenly_spread(self, number: int) -> Params:
        while len(self._sobol_points) <= number:
            self._sobol_points.append(self._axes.draw(self._sobol.ask(self._axes.distributions)))
        return self._sobol_points[number]
