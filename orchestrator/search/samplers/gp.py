"""Samples where a Gaussian process expects most gain. It starts from priors, and learns from every trial."""

from collections.abc import Sequence

import numpy
from scipy.special import expit
from scipy.stats import qmc
from threadpoolctl import ThreadpoolController

from orchestrator.config.schema.search_space import Params, Space
from orchestrator.search.samplers.bayes.gaussian_process import GaussianProcess, Points, normalized
from orchestrator.search.samplers.bayes.prior import Prior, axis_lengths
from orchestrator.search.samplers.bayes.unit_cube import UnitCube
from orchestrator.search.samplers.observations import Evidence, Observation, final_scores
from orchestrator.search.samplers.tpe import TpeSampler

# The fit grows with the cube of the trials, and by then TPE has enough to go on.
MAX_GP_TRIALS = 100
CANDIDATES = 96  # of each kind: even, around the priors' peaks, and near the best trial
STEP_SIZES = (0.03, 0.1, 0.3)  # from the best trial, as shares of each range
# A near repeat of a trial teaches little. What counts as near shrinks from this as the trials fill the space.
SPACING = 0.5
# One trial in this many goes far from all others, so that a wrong prior or a flat start traps no search.
EXPLORE_EVERY, EXPLORE_CANDIDATES = 5, 8
CHANCE_SLOPE = 4  # A place like one that failed then has a chance of 2%.
_SOBOL_BITS = 30
_THREADS = ThreadpoolController()  # It keeps a fit to one core, as the others are the trials'.


class GpSampler(TpeSampler):
    takes_evidence = True

    def __init__(self, space: Space, seed: int) -> None:
        super().__init__(space, seed)
        self._cube = UnitCube(space, axis_lengths(space))
        self.learn_from(Evidence())

    def learn_from(self, evidence: Evidence) -> None:
        with _THREADS.limit(limits=1):
            self._prior = Prior(self._cube, evidence, numpy.random.default_rng(self.seed))

    def sample(self, trials: Sequence[Observation], seed: int, retry: int) -> Params:
        if len(trials) >= MAX_GP_TRIALS or not self.space:
            return super().sample(trials, seed, retry)
        cube, rng = self._cube, numpy.random.default_rng(seed)
        # With no mark where a trial has failed, every later sample would go to that unknown place.
        scores = dict(final_scores(trials))
        if len(set(scores.values())) < 2:
            scores = {}
        tried = cube.encode([each.params for each in trials])
        if not (scores or self._prior.has_earlier_sweeps or retry):
            return cube.decode(self._spread_place(tried))
        with _THREADS.limit(limits=1):
            if (len(trials) + 1) % EXPLORE_EVERY == 0:
                places = cube.snapped(rng.random((EXPLORE_CANDIDATES, len(cube.axes))))
                gaps = self._squared_gaps(places, tried)
                return cube.decode(places[(gaps * self._chances(scores, places, rng)).argmax()])
            running = [each not in scores for each in trials]
            return cube.decode(self._best_place(scores, tried, tried[running], rng))

    def _best_place(
        self,
        scores: dict[Observation, float | None],
        tried: numpy.ndarray,
        running: numpy.ndarray,
        rng: numpy.random.Generator,
    ) -> numpy.ndarray:
        cube, prior = self._cube, self._prior
        seen, values = prior.at(cube.encode([each.params for each in scores])), normalized([*scores.values()])
        process = GaussianProcess(cube, seen, values, rng)
        even, drawn = rng.random((2, CANDIDATES, len(cube.axes)))
        places = cube.snapped(numpy.vstack([even, prior.gathered(drawn)]))
        best = seen.places[values.argmax()] if scores else places[process.mean(prior.at(places)).argmax()]
        steps = rng.normal(size=even.shape) * rng.choice(STEP_SIZES, (CANDIDATES, 1))
        near = cube.snapped(numpy.where(numpy.isnan(best), even, best + steps))
        points = prior.at(numpy.vstack([places, near]))
        if not len(tried):
            return points.places[process.mean(points).argmax()]
        novelty = numpy.expm1(-self._squared_gaps(points.places, tried) / self._spacing(len(tried)) ** 2) ** 2
        gains = process.expected_improvement(points, prior.at(running))
        return points.places[(novelty * gains * self._chances(scores, points.places, rng)).argmax()]

    def _chances(
        self, scores: dict[Observation, float | None], places: numpy.ndarray, rng: numpy.random.Generator
    ) -> numpy.ndarray:
        """Returns how likely each place is to give a result. Ranks alone leave failures too tempting."""
        if None not in scores.values():
            return numpy.ones(len(places))
        seen = self._cube.encode([each.params for each in scores])
        signs = numpy.array([-1.0 if score is None else 1.0 for score in scores.values()])
        process = GaussianProcess(self._cube, Points(seen, seen[:, :0]), signs, rng)
        return expit(CHANCE_SLOPE * process.mean(Points(places, places[:, :0])))

    def _spread_place(self, tried: numpy.ndarray) -> numpy.ndarray:
        """Returns the next point of a Sobol sequence that begins at the priors' peaks."""
        sobol = qmc.Sobol(len(self.space), bits=_SOBOL_BITS, seed=self.seed)
        digits = (sobol.random_base2(len(tried).bit_length()) * 2**_SOBOL_BITS).astype(int)
        # A shift of each binary digit moves the first point to the centre, and keeps the points even.
        shares = (digits[: len(tried) + 1] ^ digits[0] ^ 2 ** (_SOBOL_BITS - 1)) / 2**_SOBOL_BITS
        places = self._cube.snapped(self._prior.gathered(shares))
        if not len(tried):
            return places[0]
        # The first settings may have taken the turn of a point. Any point that was tried has no gap.
        return places[self._squared_gaps(places, tried).argmax()]

    def _squared_gaps(self, places: numpy.ndarray, tried: numpy.ndarray) -> numpy.ndarray:
        return self._cube.squared_distances(places, tried).sum(-1).min(-1)

    def _spacing(self, trials: int) -> float:
        return SPACING / trials ** (1 / len(self.space))
