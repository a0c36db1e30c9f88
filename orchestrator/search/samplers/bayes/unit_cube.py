"""Maps settings to points whose coordinates run from 0 to 1, and back."""

import math
from collections.abc import Sequence
from typing import Any

import numpy

from orchestrator.config.schema.search_space import Choice, Params, Range, Space, applies, count, index_of


class Axis:
    """Places one key's values. Listed numbers are evenly spaced in order. Other values have no order."""

    def __init__(self, space: Choice | Range) -> None:
        self.is_ordered = isinstance(space, Range) or all(type(each) in (int, float) for each in space.values)
        is_sorted = isinstance(space, Choice) and self.is_ordered
        self.space = Choice(sorted(space.values)) if isinstance(space, Choice) and is_sorted else space
        self._is_even = isinstance(space, Choice) or (not space.log and count(space) < math.inf)
        self._last = count(space) - 1

    def encode(self, value: Any) -> float:
        """Returns nan for a value that has no place. A number outside the space lies outside 0 to 1."""
        space = self.space
        if isinstance(space, Choice) and (index := index_of(value, space.values)) is not None:
            return index / max(self._last, 1)
        if not self.is_ordered or type(value) not in (int, float):
            return math.nan
        if isinstance(space, Choice):
            return float(numpy.interp(value, space.values, numpy.linspace(0, 1, len(space.values))))
        if space.log:
            return math.log(value / space.min) / math.log(space.max / space.min) if value > 0 else 0
        return (value - space.min) / ((space.at(int(self._last)) if self._is_even else space.max) - space.min)

    def decode(self, place: float) -> Any:
        space = self.space
        if isinstance(space, Choice):
            return space.values[round(place * self._last)]
        if self._is_even:
            return space.at(round(place * self._last))
        low, high = space.min, space.max
        value = low * (high / low) ** place if space.log else low + place * (high - low)
        # Three digits say all that the search knows, unless the range is very narrow.
        digits = 3 + max(0, math.ceil(math.log10(max(abs(low), abs(high)) / (high - low)) - 0.5))
        return round(value) if space.integer else float(min(max(float(f"{value:.{digits}g}"), low), high))

    def snapped(self, places: numpy.ndarray) -> numpy.ndarray:
        """Moves places to the nearest that a value has."""
        space, places = self.space, places.clip(0, 1)
        if self._is_even:
            return numpy.round(places * self._last) / max(self._last, 1)
        if isinstance(space, Range) and space.integer:
            span = math.log(space.max / space.min)
            return numpy.log(numpy.round(space.min * numpy.exp(places * span)) / space.min) / span
        return places


class UnitCube:
    """Gives each key an axis. A key that a setting lacks has the coordinate nan."""

    def __init__(self, space: Space, lengths: Sequence[float] | float = 1) -> None:
        """`lengths` stretches each axis in distances."""
        self.space = space
        self._squared_lengths = numpy.square(lengths)
        self.axes = {key: Axis(each) for key, each in space.items()}
        self.is_ordered = numpy.array([axis.is_ordered for axis in self.axes.values()], dtype=bool)

    def encode(self, settings: Sequence[Params]) -> numpy.ndarray:
        rows = [
            [axis.encode(params[key]) if key in params else math.nan for key, axis in self.axes.items()]
            for params in settings
        ]
        return numpy.array(rows, dtype=float).reshape(len(settings), len(self.axes))

    def decode(self, point: numpy.ndarray) -> Params:
        params: Params = {}
        for (key, axis), place in zip(self.axes.items(), point.tolist(), strict=True):
            if applies(self.space[key], params):
                params[key] = axis.decode(place)
        return params

    def snapped(self, points: numpy.ndarray) -> numpy.ndarray:
        """Moves points to the nearest settings."""
        columns: dict[str, numpy.ndarray] = {}
        for (key, axis), places in zip(self.axes.items(), points.T, strict=True):
            columns[key] = axis.snapped(places)
            for other, values in self.space[key].when.items():
                allowed = [self.axes[other].encode(value) for value in values]
                columns[key] = numpy.where(numpy.isin(columns[other], allowed), columns[key], math.nan)
        return numpy.stack(list(columns.values()), axis=-1)

    def squared_distances(self, these: numpy.ndarray, those: numpy.ndarray) -> numpy.ndarray:
        """Returns them for each pair of points and each key. A missing key lies in the middle of its axis."""
        gaps = numpy.nan_to_num(these, nan=0.5)[:, None] - numpy.nan_to_num(those, nan=0.5)[None]
        squares = gaps**2 if self.is_ordered.all() else numpy.where(self.is_ordered, gaps**2, gaps != 0)
        return squares * self._squared_lengths
