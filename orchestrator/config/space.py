"""The search space: what each swept key may take."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

MAX_TRIALS = 100_000


@dataclass(frozen=True)
class Choice:
    values: list[Any]


@dataclass(frozen=True)
class Range:
    """Both bounds are included."""

    min: float
    max: float
    log: bool = False
    integer: bool = False


def grid(parameters: Mapping[str, Choice | Range]) -> Iterator[dict[str, Any]]:
    """Every combination of values, with the last key changing fastest."""
    for values in itertools.product(*_axes(parameters)):
        yield dict(zip(parameters, values, strict=True))


def grid_size(parameters: Mapping[str, Choice | Range]) -> int:
    return math.prod(len(axis) for axis in _axes(parameters))


def _axes(parameters: Mapping[str, Choice | Range]) -> Iterator[list[Any]]:
    for key, space in parameters.items():
        if isinstance(space, Range):
            raise ValueError(f"{key} is a range, which has no grid")
        yield space.values
