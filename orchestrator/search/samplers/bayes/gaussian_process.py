"""Regresses scores on settings with a Gaussian process, whose mean is a weighted sum of priors."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy
from scipy.special import ndtr, ndtri
from scipy.stats import rankdata

from orchestrator.search.samplers.bayes.unit_cube import UnitCube

# A few trials cannot fix the length scales, so these are drawn, and the likeliest draws are averaged.
DRAWS, KEPT_DRAWS = 48, 6
LENGTH_SCALE, LENGTH_SCALE_SPREAD = 0.35, 0.7
NOISE, NOISE_SPREAD = 0.2, 0.7
# This is the standard deviation of a prior's weight, over its mean. The scores can thus cancel a prior.
PRIOR_DOUBT = 0.5


@dataclass(frozen=True)
class Points:
    """Holds settings in the unit cube, and what each prior expects of each."""

    places: numpy.ndarray
    priors: numpy.ndarray


def normalized(scores: Sequence[float | None]) -> numpy.ndarray:
    """Puts scores on the scale of the process, with None last.

    It averages their ranks and their logarithmic gaps to the best, so that one perplexity of a million
    flattens no others, and a narrow lead still differs from a wide one.
    """
    values = numpy.array([-numpy.inf if each is None else each for each in scores])
    ranks = ndtri((rankdata(values) - 0.5) / len(values))
    finite = values[numpy.isfinite(values)]
    if len(finite) < 3 or finite.min() == finite.max():
        return ranks
    gaps = finite.max() - values.clip(finite.min(), finite.max())
    logs = -numpy.log(gaps + numpy.median(gaps[gaps > 0]) / 2)
    return (ranks + (logs - logs.mean()) / logs.std()) / 2


class GaussianProcess:
    def __init__(
        self, cube: UnitCube, seen: Points, values: numpy.ndarray, rng: numpy.random.Generator
    ) -> None:
        self._cube, self._seen = cube, seen
        keys = len(cube.axes)
        # With more keys, each explains less of the score.
        self._scales = LENGTH_SCALE * keys**0.5 * rng.lognormal(0, LENGTH_SCALE_SPREAD, (DRAWS, keys))
        self._noise = NOISE * rng.lognormal(0, NOISE_SPREAD, DRAWS)
        covariance, residuals = self._noisy_covariance(seen), values - seen.priors.sum(-1)
        solved = numpy.linalg.solve(covariance, residuals)
        misfit = solved @ residuals + numpy.linalg.slogdet(covariance)[1]
        kept = misfit.argsort()[:KEPT_DRAWS]
        self._scales, self._noise, self._solved = self._scales[kept], self._noise[kept], solved[kept]
        likelihoods = numpy.exp((misfit.min() - misfit[kept]) / 2)
        self._weights = likelihoods / likelihoods.sum()

    def mean(self, points: Points) -> numpy.ndarray:
        return self._weights @ self._means(points)

    def expected_improvement(self, points: Points, running: Points) -> numpy.ndarray:
        """Takes each running trial to score what is expected of it, so that the next goes elsewhere."""
        known = Points(
            numpy.vstack([self._seen.places, running.places]),
            numpy.vstack([self._seen.priors, running.priors]),
        )
        cross = self._covariance(points, known)
        explained = (cross @ numpy.linalg.inv(self._noisy_covariance(known)) * cross).sum(-1)
        variance = 2 + PRIOR_DOUBT**2 * (points.priors**2).sum(-1) - explained
        deviation = numpy.sqrt(variance.clip(1e-12))
        gain = (self._means(points) - self._means(known).max(-1, keepdims=True)) / deviation
        density = numpy.exp(-(gain**2) / 2) / numpy.sqrt(2 * numpy.pi)
        return self._weights @ (deviation * (gain * ndtr(gain) + density))

    def _means(self, points: Points) -> numpy.ndarray:
        return (
            points.priors.sum(-1) + (self._covariance(points, self._seen) @ self._solved[..., None])[..., 0]
        )

    def _noisy_covariance(self, points: Points) -> numpy.ndarray:
        return self._covariance(points, points) + self._noise[:, None, None] ** 2 * numpy.eye(
            len(points.places)
        )

    def _covariance(self, these: Points, those: Points) -> numpy.ndarray:
        """Returns, for each draw, the sum of Matérn's 5/2 kernel, a constant and the priors' term."""
        squares = self._cube.squared_distances(these.places, those.places)
        gaps = numpy.sqrt(5 * numpy.tensordot(self._scales**-2, squares, (1, 2)))
        matern = (1 + gaps + gaps**2 / 3) * numpy.exp(-gaps)
        return matern + 1 + PRIOR_DOUBT**2 * these.priors @ those.priors.T
