"""Says what is expected of a setting before any trial: from guesses, usual values and earlier sweeps."""

from dataclasses import dataclass

import numpy

from orchestrator.config.schema.script_names import trainer_name
from orchestrator.config.schema.search_space import Choice, Space
from orchestrator.search.samplers.bayes.gaussian_process import GaussianProcess, Points, normalized
from orchestrator.search.samplers.bayes.unit_cube import Axis, UnitCube
from orchestrator.search.samplers.observations import Evidence

# These are in standard deviations of the scores.
GUESS_WEIGHT, RATE_WEIGHT, USUAL_WEIGHT, EARLIER_WEIGHT = 1.5, 1.5, 1.0, 1.0
# These are shares of a key's range.
GUESS_WIDTH, RATE_WIDTH, USUAL_WIDTH = 0.15, 0.18, 0.4
FAR_OUTSIDE = 10  # A trial this many ranges away teaches nothing, and greater distances could overflow.
# Adam's default stands in where nothing is known of the model. Adapters take more.
UNKNOWN_MODELS_RATE, UNKNOWN_LORA_RATE = 1e-3, 3e-3
# Whoever wrote the range expects the best rate inside it, and not at its edge.
RATE_MARGIN, UNKNOWN_MODELS_MARGIN = 0.1, 0.3
# The score turns on the rate far more than on any other key, so its axis counts as this much longer.
RATE_AXIS_LENGTH = 3
# In a fixed number of epochs, more steps, less regularization and larger adapters tend to win.
_LOW = "batch_size per_device_train_batch_size weight_decay l1 l2 adam_epsilon epsilon"
_RANKS = "model.lora.rank lora_rank lora_r"
USUAL_PLACES = dict.fromkeys(_LOW.split(), 0.1) | dict.fromkeys(_RANKS.split(), 0.75)


@dataclass(frozen=True)
class Peak:
    """Favours one place on a key's axis. Its heavy tails keep a wrong place from ruling out the right one."""

    place: float
    width: float
    weight: float

    def height(self, places: numpy.ndarray, axis: Axis) -> numpy.ndarray:
        gaps = places - self.place if axis.is_ordered else 1.0 * (places != self.place)
        return numpy.nan_to_num(1 / (1 + (gaps / self.width) ** 2), nan=0.5) - 0.5

    def quantiles(self, shares: numpy.ndarray, axis: Axis) -> numpy.ndarray:
        """Maps even shares to places that gather around the peak. A half gives the peak itself."""
        if not axis.is_ordered:
            return numpy.where(abs(shares - 0.5) < 0.25, self.place, (shares * 2 + 0.5) % 1)
        reach = numpy.where(shares < 0.5, self.place, 1 - self.place) / self.width
        return self.place + self.width * numpy.tan((2 * shares - 1) * numpy.arctan(reach))


class Prior:
    def __init__(self, cube: UnitCube, evidence: Evidence, rng: numpy.random.Generator) -> None:
        self._cube = cube
        self._peaks = [
            (at, axis, peak)
            for at, (key, axis) in enumerate(cube.axes.items())
            for peak in _peaks(key, cube, evidence)
        ]
        self._earlier = []
        for sweep in evidence.earlier.values():
            seen = self._with_peaks(_within_reach(cube.encode([params for params, _ in sweep])))
            scores = [score for _, score in sweep]
            self._earlier.append(GaussianProcess(cube, seen, normalized(scores), rng))

    @property
    def has_earlier_sweeps(self) -> bool:
        return bool(self._earlier)

    def at(self, places: numpy.ndarray) -> Points:
        points = self._with_peaks(places)
        if not self._earlier:
            return points
        means = numpy.stack([each.mean(points) for each in self._earlier], axis=-1)
        return Points(places, EARLIER_WEIGHT * means / len(self._earlier))

    def gathered(self, shares: numpy.ndarray) -> numpy.ndarray:
        """Moves evenly spread points towards the peaks. A key's two peaks take turns, the guess first."""
        places, moved = shares.copy(), set()
        for at, axis, peak in self._peaks:
            rows = slice(None, None, 2 if at in moved else 1)
            places[rows, at] = peak.quantiles(shares[rows, at], axis)
            moved.add(at)
        return places

    def _with_peaks(self, places: numpy.ndarray) -> Points:
        heights = [peak.weight * peak.height(places[:, at], axis) for at, axis, peak in self._peaks]
        return Points(places, numpy.array(heights).reshape(len(heights), len(places)).T)


def axis_lengths(space: Space) -> list[float]:
    return [RATE_AXIS_LENGTH if _name(key) == "learning_rate" else 1 for key in space]


def _within_reach(places: numpy.ndarray) -> numpy.ndarray:
    """Moves a key that lay wholly outside today's range to its edge, so that the other keys still teach."""
    inside = places.clip(0, 1)
    return numpy.where((places == inside).any(0), places.clip(-FAR_OUTSIDE, 1 + FAR_OUTSIDE), inside)


def _peaks(key: str, cube: UnitCube, evidence: Evidence) -> list[Peak]:
    """Returns the usual place and then the guess. The usual one stays, in case the guess is wrong."""
    space, axis = cube.space[key], cube.axes[key]
    guesses = space.guess if isinstance(space, Choice) else [space.guess] * (space.guess is not None)
    guessed = [Peak(axis.encode(guess), GUESS_WIDTH, GUESS_WEIGHT) for guess in guesses]
    name = _name(key)
    if name == "learning_rate" and axis.is_ordered:
        has_lora = any(_name(each) in _RANKS.split() for each in cube.space)
        unknown = UNKNOWN_LORA_RATE if has_lora else UNKNOWN_MODELS_RATE
        place = axis.encode(evidence.learning_rate or unknown)
        margin = RATE_MARGIN if evidence.learning_rate else UNKNOWN_MODELS_MARGIN
        weight = RATE_WEIGHT / 2 if guessed else RATE_WEIGHT
        return [Peak(min(max(place, margin), 1 - margin), RATE_WIDTH, weight), *guessed]
    if not guessed and name in USUAL_PLACES and axis.is_ordered:
        return [Peak(USUAL_PLACES[name], USUAL_WIDTH, USUAL_WEIGHT)]
    return guessed


def _name(key: str) -> str:
    return trainer_name(key) or key.removeprefix("training.")
