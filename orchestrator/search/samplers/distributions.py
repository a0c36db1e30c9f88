"""Describes the search space as Optuna's distributions."""

import math
from dataclasses import dataclass
from typing import Any

import optuna
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

from orchestrator.config.schema.search_space import Choice, Params, Range, Space, applies, count, index_of

# The Gaussian process lists every value of a discrete range. A longer one is sampled as a float, and rounded.
MAX_DISCRETE_VALUES = 1000


@dataclass(frozen=True)
class _Dimension:
    """Gives Optuna the position of a listed or stepped value, as it takes no lists or mappings as values."""

    space: Choice | Range
    distribution: CategoricalDistribution | FloatDistribution | IntDistribution

    def encode(self, value: Any) -> Any:
        space = self.space
        if isinstance(space, Choice):
            return index_of(value, space.values)
        return round((value - space.min) / space.step) if space.step else value

    def decode(self, number: Any) -> Any:
        space = self.space
        if isinstance(space, Choice):
            return space.values[round(number)]
        if space.step:
            return space.at(round(number))
        return round(number) if space.integer else number

    def ask(self, asked: optuna.Trial, key: str) -> Any:
        each = self.distribution
        if isinstance(each, CategoricalDistribution):
            return asked.suggest_categorical(key, each.choices)
        suggest: Any = asked.suggest_int if isinstance(each, IntDistribution) else asked.suggest_float
        number = float(suggest(key, each.low, each.high, log=each.log))
        # Optuna does not check this. Single precision may round a number to just past a bound.
        inside = min(max(number, each.low), each.high)
        if not math.isclose(number, inside, rel_tol=1e-6):
            raise ValueError(f"its sample for {key} is {number}, outside {each.low} to {each.high}")
        return inside


class Distributions:
    def __init__(self, parameters: Space) -> None:
        self._dimensions = {key: _dimension(space) for key, space in parameters.items()}
        self.by_key: dict[str, Any] = {key: each.distribution for key, each in self._dimensions.items()}

    def sample(self, asked: optuna.Trial) -> Params:
        params: Params = {}
        for key, dimension in self._dimensions.items():
            if applies(dimension.space, params):
                params[key] = dimension.decode(dimension.ask(asked, key))
        return params

    def encode(self, params: Params) -> dict[str, Any]:
        return {key: self._dimensions[key].encode(value) for key, value in params.items()}


def _dimension(space: Choice | Range) -> _Dimension:
    if isinstance(space, Choice):
        # Listed numbers have an order, so that a result at batch 32 says more about 64 than about 256.
        if all(type(each) in (int, float) for each in space.values):
            ordered = Choice(sorted(space.values), space.when)
            return _Dimension(ordered, IntDistribution(0, len(space.values) - 1))
        return _Dimension(space, CategoricalDistribution(range(len(space.values))))
    low, high = (0, count(space) - 1) if space.step else (space.min, space.max)
    is_log = space.log and not space.step
    if count(space) > MAX_DISCRETE_VALUES:
        return _Dimension(space, FloatDistribution(low, high, log=is_log))
    return _Dimension(space, IntDistribution(int(low), int(high), log=is_log))
