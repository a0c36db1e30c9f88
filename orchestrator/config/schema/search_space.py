"""Defines the search space: the values that each swept key may take."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

MAX_TRIALS = 100_000

Params = dict[str, Any]


@dataclass(frozen=True)
class Choice:
    values: list[Any]
    # It is swept only in trials where each of these earlier keys has one of the values.
    when: dict[str, list[Any]] = field(default_factory=dict)
    guess: tuple[Any, ...] = ()  # It holds the value that the user expects to be best, which may be null.


@dataclass(frozen=True)
class Range:
    """Holds the numbers from `min` to `max`, both included."""

    min: float
    max: float
    log: bool = False
    integer: bool = False
    step: float | None = None
    when: dict[str, list[Any]] = field(default_factory=dict)
    guess: float | None = None

    def at(self, steps: int) -> float:
        """Returns the value this many steps from `min`, in decimals, so that three of 0.1 are 0.3."""
        value = Decimal(str(self.min)) + steps * Decimal(str(self.step or 1))
        return int(value) if self.integer else float(value)


Space = Mapping[str, Choice | Range]


def is_number(value: Any) -> bool:
    return type(value) in (int, float)


def count(space: Choice | Range) -> float:
    if isinstance(space, Choice):
        return len(space.values)
    if not (space.step or space.integer):
        return math.inf
    return int((Decimal(str(space.max)) - Decimal(str(space.min))) / Decimal(str(space.step or 1))) + 1


def index_of(value: Any, values: list[Any]) -> int | None:
    """Returns the value's index, or None. Unlike `list.index`, it tells true from 1."""
    equal = (index for index, each in enumerate(values) if each == value)
    return next(
        (index for index in equal if isinstance(values[index], bool) == isinstance(value, bool)), None
    )


def applies(space: Choice | Range, params: Params) -> bool:
    return all(
        key in params and index_of(params[key], values) is not None for key, values in space.when.items()
    )


def holds(space: Choice | Range, value: Any) -> bool:
    if isinstance(space, Choice):
        return index_of(value, space.values) is not None
    if type(value) not in ((int,) if space.integer else (int, float)) or not space.min <= value <= space.max:
        return False
    return not space.step or value == space.at(round((value - space.min) / space.step))


def as_sampled(space: Choice | Range, value: Any) -> Any:
    """Returns a value that the space holds, in the space's own type: 1.0 for 1."""
    if isinstance(space, Choice):
        return space.values[index_of(value, space.values) or 0]
    return value if space.integer else float(value)


def fits_in(parameters: Space, params: Params) -> bool:
    active = {key for key, space in parameters.items() if applies(space, params)}
    return active == params.keys() and all(holds(parameters[key], value) for key, value in params.items())


def grid(parameters: Space, chosen: Params | None = None) -> Iterator[Params]:
    """Yields every combination of values, with the last key changing fastest."""
    chosen = chosen or {}
    if not parameters:
        yield chosen
        return
    (key, space), *rest = parameters.items()
    if not applies(space, chosen):
        yield from grid(dict(rest), chosen)
        return
    if count(space) == math.inf:
        raise ValueError(f"{key} is a range, which has no grid")
    for value in space.values if isinstance(space, Choice) else map(space.at, range(int(count(space)))):
        yield from grid(dict(rest), {**chosen, key: value})


def grid_size(parameters: Space) -> float:
    """Returns the number of different settings. Past the limit on trials it is only a bound."""
    named = {key for space in parameters.values() for key in space.when}
    deciding = {key: space for key, space in parameters.items() if key in named}
    others = [space for key, space in parameters.items() if key not in deciding]
    return sum(
        math.prod(min(count(space), MAX_TRIALS + 1) for space in others if applies(space, chosen))
        for chosen in itertools.islice(grid(deciding), MAX_TRIALS + 1)
    )


def corners(parameters: Space, max_values: int) -> Iterator[Params]:
    """Yields every listed value and every bound once, with the other keys at their first."""
    values = {key: extremes(space)[:max_values] for key, space in parameters.items()}
    first = {key: listed[0] for key, listed in values.items()}
    changes = [{key: value} for key in values for value in values[key][0 if parameters[key].when else 1 :]]
    for change in [{}, *changes]:
        for key in reversed(list(parameters)):  # This makes each changed key's condition hold.
            if key in change:
                change = {outer: allowed[0] for outer, allowed in parameters[key].when.items()} | change
        params: Params = {}
        for key, space in parameters.items():
            if applies(space, params):
                params[key] = (first | change)[key]
        yield params


def extremes(space: Choice | Range) -> list[Any]:
    if isinstance(space, Choice):
        return space.values
    size = count(space)
    return [space.at(0), space.at(int(size) - 1)] if size < math.inf else [space.min, space.max]
