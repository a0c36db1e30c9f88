"""Optuna's Gaussian process, which also learns from trials that were stopped or are still running."""

import warnings
from collections.abc import Sequence

import optuna
from scipy.stats import norm, rankdata
from threadpoolctl import threadpool_limits

from orchestrator.config.space import Params
from orchestrator.sweep.samplers.axes import Axes
from orchestrator.sweep.samplers.history import Observation, forecasts

FEWEST_SCORES, MOST_SCORES_AWAITED = 2, 10


class GaussianProcess:
    def __init__(self, axes: Axes, sweep_seed: int) -> None:
        self._axes = axes
        self._sweep_seed = sweep_seed

    def draw(self, trials: Sequence[Observation], seed: int) -> Params:
        axes = self._axes
        scored = [each for each in trials if each.score is not None and not each.is_infeasible]
        # With no mark where a trial has failed, every later draw would go to that unknown place.
        barren = [each for each in trials if each.is_infeasible or (each.outcome and each.score is None)]
        awaited = min(max(FEWEST_SCORES, len(axes.distributions)), MOST_SCORES_AWAITED)
        if not scored or len(scored) + len(barren) < awaited:
            return self._evenly_spread(len(trials))
        # By rank, so that one perplexity of a million does not flatten all the others.
        ranks = rankdata([*forecasts(scored), *[float("-inf")] * len(barren)])
        if ranks.min() == ranks.max():  # equal scores point nowhere
            return self._evenly_spread(len(trials))
        sampler = optuna.samplers.GPSampler(seed=seed, n_startup_trials=0)
        study = optuna.create_study(direction="maximize", sampler=sampler)
        for trial, value in zip([*scored, *barren], norm.ppf((ranks - 0.5) / len(ranks)), strict=True):
            study.tell(self._entered(study, trial.params), float(value))
        for trial in trials:
            if trial.outcome is None and trial.score is None:
                self._entered(study, trial.params)
        with threadpool_limits(1):  # the other cores are the trials'
            return axes.draw(study.ask(axes.distributions))

    def _entered(self, study: optuna.Study, params: Params) -> optuna.Trial:
        study.enqueue_trial(self._axes.all_places(params))
        return study.ask(self._axes.distributions)

    def _evenly_spread(self, number: int) -> Params:
        """That point of the sweep's Sobol sequence."""
        with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
            sampler = optuna.samplers.QMCSampler(scramble=True, seed=self._sweep_seed)
        study = optuna.create_study(sampler=sampler)
        study.tell(self._entered(study, {}), 0)  # the sampler takes its space from a first trial
        for _ in range(number):
            study.ask(self._axes.distributions)
        return self._axes.draw(study.ask(self._axes.distributions))
