"""The search space as Optuna's distributions."""

from dataclasses import dataclass
from typing import Any

import optuna
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

from orchestrator.config.schema.search_space import Choice, Params, Range, Space, applies, count, index_of

# The Gaussian process lists every value of a discrete range. A longer one is drawn as a float, and rounded.
MAX_DISCRETE_VALUES = 1000


@dataclass(frozen=True)
class _Axis:
    """Listed and stepped values go by position, as Optuna takes no lists or mappings as values."""

    space: Choice | Range
    distribution: CategoricalDistribution | FloatDistribution | IntDistribution

    def place_of(self, value: Any) -> Any:
        space = self.space
        if isinstance(space, Choice):
            return index_of(value, space.values)
        return round((value - space.min) / space.step) if space.step else value

    def value_at(self, place: Any) -> Any:
        space = self.space
        if isinstance(space, Choice):
            return space.values[place]
        if space.step:
            return space.at(round(place))
        return round(place) if space.integer else place

    def ask(self, asked: optuna.Trial, key: str) -> Any:
        each = self.distribution
        if isinstance(each, CategoricalDistribution):
            return asked.suggest_categorical(key, each.choices)
        if isinstance(each, IntDistribution):
            return asked.suggest_int(key, each.low, each.high, log=each.log)
        return asked.suggest_float(key, each.low, each.high, log=each.log)


class Distributions:
    def __init__(self, parameters: Space) -> None:
        self._parameters = parameters
        self._axes = {key: _axis(space) for key, space in parameters.items()}
        self.distributions: dict[str, Any] = {key: axis.distribution for key, axis in self._axes.items()}

    def draw(self, asked: optuna.Trial) -> Params:
        params: Params = {}
        for key, axis in self._axes.items():
            if applies(self._parameters[key], params):
                params[key] = axis.value_at(axis.ask(asked, key))
        return params

    def places(self, params: Params) -> dict[str, Any]:
        return {key: self._axes[key].place_of(value) for key, value in params.items()}


def _axis(space: Choice | Range) -> _Axis:
    if isinstance(space, Choice):
        # Listed numbers have an order, so that a result at batch 32 says more about 64 than about 256.
        if all(type(each) in (int, float) for each in space.values):
            return _Axis(Choice(sorted(space.values)), IntDistribution(0, len(space.values) - 1))
        return _Axis(space, CategoricalDistribution(range(len(space.values))))
    low, high = (0, count(space) - 1) if space.step else (space.min, space.max)
    is_log = space.log and not space.step
    if count(space) > MAX_DISCRETE_VALUES:
        return _Axis(space, FloatDistribution(low, high, log=is_log))
    return _Axis(space, IntDistribution(int(low), int(high), log=is_log))
