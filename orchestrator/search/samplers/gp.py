"""Samples with Optuna's Gaussian process, which here also learns from stopped and running trials."""

import warnings
from collections.abc import Sequence

import optuna
from scipy.stats import norm, rankdata
from threadpoolctl import threadpool_limits

from orchestrator.config.schema.search_space import Params, Space
from orchestrator.search.samplers.observations import Observation, extrapolated_scores
from orchestrator.search.samplers.tpe import TpeSampler

MIN_SCORES, MAX_SCORES_AWAITED = 2, 10
# The fit grows with the cube of the trials, and by then TPE has enough to go on.
MAX_GP_TRIALS = 100


class GpSampler(TpeSampler):
    def __init__(self, space: Space, seed: int) -> None:
        super().__init__(space, seed)
        with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
            sampler = optuna.samplers.QMCSampler(scramble=True, seed=seed)
        self._sobol = optuna.create_study(sampler=sampler)
        self._sobol.tell(self._sobol.ask(self.distributions.by_key), 0)  # it takes its space from a trial
        self._sobol_points: list[Params] = []

    def sample(self, trials: Sequence[Observation], seed: int, retry: int) -> Params:
        # The GP would repeat its suggestion, so a duplicate falls back to TPE.
        params = None if retry or len(trials) >= MAX_GP_TRIALS else self._fit_and_sample(trials, seed)
        return params or super().sample(trials, seed, retry)

    def _fit_and_sample(self, trials: Sequence[Observation], seed: int) -> Params | None:
        # With no mark where a trial has failed, every later sample would go to that unknown place.
        failed = [each for each in trials if each.has_no_result]
        scored = [each for each in trials if each.is_comparable]
        awaited = min(max(MIN_SCORES, len(self.space)), MAX_SCORES_AWAITED)
        # Ranks keep one perplexity of a million from flattening all the others.
        ranks = rankdata([*extrapolated_scores(scored), *[float("-inf")] * len(failed)])
        if not scored or len(ranks) < awaited or ranks.min() == ranks.max():
            return self._sobol_point(len(trials))
        # A key that a trial lacks is entered at random, so that it is seen to make no difference there.
        study = optuna.create_study(direction="maximize", sampler=optuna.samplers.RandomSampler(seed))
        for trial, value in zip([*scored, *failed], norm.ppf((ranks - 0.5) / len(ranks)), strict=True):
            study.tell(self._enter(study, trial.params), float(value))
        for trial in trials:
            if trial.outcome is None and not trial.is_comparable:
                self._enter(study, trial.params)
        study.sampler = optuna.samplers.GPSampler(seed=seed, n_startup_trials=0)
        try:
            with threadpool_limits(1):  # the other cores are the trials'
                return self.distributions.sample(study.ask(self.distributions.by_key))
        except RuntimeError:  # torch raises it when running trials lie too close for a Cholesky factor
            return None

    def _enter(self, study: optuna.Study, params: Params) -> optuna.Trial:
        study.enqueue_trial(self.distributions.encode(params))
        return study.ask(self.distributions.by_key)

    def _sobol_point(self, number: int) -> Params:
        while len(self._sobol_points) <= number:
            self._sobol_points.append(self.distributions.sample(self._sobol.ask(self.distributions.by_key)))
        return self._sobol_points[number]
