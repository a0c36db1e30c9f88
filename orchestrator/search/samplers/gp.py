"""Samples where a Gaussian process expects most gain. It starts from priors, and learns from every trial."""

from collections.abc import Sequence

import numpy
from scipy.stats import qmc
from threadpoolctl import ThreadpoolController

from orchestrator.config.schema.search_space import Params, Space
from orchestrator.search.samplers.bayes.gaussian_process import GaussianProcess
from orchestrator.search.samplers.bayes.prior import Prior, normalized
from orchestrator.search.samplers.bayes.unit_cube import UnitCube
from orchestrator.search.samplers.observations import Evidence, Observation, final_scores
from orchestrator.search.samplers.tpe import TpeSampler

# The fit grows with the cube of the trials, and by then TPE has enough to go on.
MAX_GP_TRIALS = 100
CANDIDATES = 96  # of each kind: even, by the priors, and near the best trial
MIN_SCORES = 2
SPACING = 0.15
_SOBOL_BITS = 30
_THREADS = ThreadpoolController()


class GpSampler(TpeSampler):
    takes_evidence = True

    def __init__(self, space: Space, seed: int) -> None:
        super().__init__(space, seed)
        self._cube = UnitCube(space)
        self.learn_from(Evidence())

    def learn_from(self, evidence: Evidence) -> None:
        with _THREADS.limit(limits=1):
            self._prior = Prior(self._cube, evidence, numpy.random.default_rng(self.seed))

    def sample(self, trials: Sequence[Observation], seed: int, retry: int) -> Params:
        if len(trials) >= MAX_GP_TRIALS or not self.space:
            return super().sample(trials, seed, retry)
        with _THREADS.limit(limits=1):  # The other cores are the trials'.
            return self._cube.decode(self._next_place(trials, numpy.random.default_rng(seed), retry))

    def _next_place(
        self, trials: Sequence[Observation], rng: numpy.random.Generator, retry: int
    ) -> numpy.ndarray:
        cube, prior = self._cube, self._prior
        # With no mark where a trial has failed, every later sample would go to that unknown place.
        known = final_scores(trials)
        scores = numpy.array([-numpy.inf if score is None else score for _, score in known])
        is_informed = len(scores) >= MIN_SCORES and scores.min() < scores.max()
        if not (is_informed or prior.has_earlier_sweeps or retry):
            return cube.snapped(prior.gathered(self._sobol_point(len(trials))))[0]
        fitted = [each for each, _ in known] if is_informed else []
        seen = prior.at(cube.encode([each.params for each in fitted]))
        running = prior.at(cube.encode([each.params for each in trials if each not in fitted]))
        values = normalized(scores) if is_informed else numpy.zeros(0)
        process = GaussianProcess(cube, seen, values, rng)
        even, drawn = rng.random((2, CANDIDATES, len(cube.axes)))
        candidates = numpy.vstack([even, prior.gathered(drawn)])
        centre = (
            seen.places[values.argmax()]
            if fitted
            else candidates[process.mean(prior.at(candidates)).argmax()]
        )
        steps = rng.normal(0, 1, even.shape) * rng.choice([0.03, 0.1, 0.3], (CANDIDATES, 1))
        near = numpy.where(numpy.isnan(centre), even, centre + steps)
        points = prior.at(cube.snapped(numpy.vstack([candidates, near])))
        if not trials:
            return points.places[process.mean(points).argmax()]
        gaps = (
            cube.squared_distances(points.places, numpy.vstack([seen.places, running.places])).sum(-1).min(-1)
        )
        spacing = SPACING / len(trials) ** (1 / len(cube.axes)) * 2
        gains = process.expected_improvement(points, running) * -numpy.expm1(-gaps / spacing**2)
        return points.places[gains.argmax()]

    def _sobol_point(self, number: int) -> numpy.ndarray:
        """Returns a point of a scrambled Sobol sequence, shifted digit by digit to begin at the centre."""
        sobol = qmc.Sobol(len(self.space), bits=_SOBOL_BITS, seed=self.seed)
        digits = (sobol.random_base2(number.bit_length()) * 2**_SOBOL_BITS).astype(int)
        return (digits[[number]] ^ digits[0] ^ 2 ** (_SOBOL_BITS - 1)) / 2**_SOBOL_BITS
