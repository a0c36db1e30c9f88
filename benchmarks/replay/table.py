"""Reads a table of learning curves, and serves a sampled setting with the nearest recorded one."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy
import pandas

from orchestrator.config.schema.script_names import trainer_name
from orchestrator.config.schema.search_space import Choice, Params, Range, Space
from orchestrator.search.samplers.bayes.unit_cube import UnitCube
from trials.errors import InputError

MEASURES = ["epoch", "train_loss", "validation_score", "test_score"]
MAX_MEGABYTES = 100
LOG_SCALE_SPAN = 8
_FORMAT = f"A table has a column for each parameter, and then {', '.join(MEASURES)}"


@dataclass(frozen=True)
class Point:
    """Holds one evaluation. A validation score of nan is a divergence."""

    epoch: float
    train_loss: float
    validation_score: float
    test_score: float


class Table:
    def __init__(self, path: Path) -> None:
        frame = _read(path)
        names = [
            name for name in frame.columns[: frame.columns.get_loc("epoch")] if frame[name].nunique() > 1
        ]
        if not names:
            raise InputError(f"{path}:1: no column before epoch has two values. {_FORMAT}")
        if len(repeats := frame.index[frame.duplicated([*names, "epoch"])]):
            raise InputError(f"{path}:{repeats[0]}: an earlier row has this setting and epoch. Keep one")
        self._path = path
        # The search sees the columns as a script's arguments, and so knows only their names.
        self.space = {f"script.args.{name}": _space(frame[name]) for name in names}
        self.settings: list[Params] = []
        self.curves: list[list[Point]] = []
        for values, rows in frame.sort_values([*names, "epoch"]).groupby(names):
            self.settings.append(dict(zip(self.space, values, strict=True)))
            self.curves.append([Point(*row) for row in rows[MEASURES].to_numpy().tolist()])
        if all(any(math.isnan(each.validation_score) for each in curve) for curve in self.curves):
            raise InputError(f"{path}: every setting diverges, so no search can win. Add some that train")
        longest = frame["epoch"].max()
        for curve in self.curves:
            # Where the rows end with a divergence, the trial's length must not tell the scheduler of it.
            if [each for each in curve if math.isnan(each.validation_score)] == [curve[-1]]:
                curve.append(replace(curve[-1], epoch=longest))
        self._cube = UnitCube(self.space)
        self._points = self._cube.encode(self.settings)

    @property
    def rate_key(self) -> str:
        for key, space in self.space.items():
            if trainer_name(key) == "learning_rate" and isinstance(space, Range):
                return key
        raise InputError(f"{self._path}:1: a guess needs a column of numbers named learning_rate")

    def space_with(self, guess: float | None) -> Space:
        """Returns the space with a guess of the learning rate, moved inside its bounds."""
        if guess is None or not isinstance(rates := self.space[self.rate_key], Range):
            return self.space
        return self.space | {self.rate_key: replace(rates, guess=min(max(guess, rates.min), rates.max))}

    def curve(self, params: Params) -> list[Point]:
        distances = self._cube.squared_distances(self._cube.encode([params]), self._points)
        return self.curves[distances.sum(-1).argmin()]

    def best_scores(self) -> numpy.ndarray:
        """Returns each setting's best validation score. One that diverged has that of the worst other."""
        scores = numpy.array([numpy.max([each.validation_score for each in curve]) for curve in self.curves])
        return numpy.nan_to_num(scores, nan=numpy.nanmin(scores))


def _read(path: Path) -> pandas.DataFrame:
    """Returns the rows by their line numbers."""
    try:
        if path.stat().st_size > MAX_MEGABYTES * 1e6:
            raise InputError(f"{path}: the file is over the limit of {MAX_MEGABYTES} MB. Keep fewer settings")
        frame = pandas.read_csv(
            path, dtype=str, keep_default_na=False, skip_blank_lines=False, skipinitialspace=True
        )
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except ValueError as error:
        raise InputError(f"{path}: {str(error).strip()}. Save it as CSV in UTF-8") from None
    frame = frame.rename(columns=str.strip)
    if missing := [name for name in MEASURES if name not in frame]:
        raise InputError(f"{path}:1: it has no {missing[0]}. {_FORMAT}, with commas between")
    if not isinstance(frame.index, pandas.RangeIndex):
        raise InputError(f"{path}:2: this row has more cells than the header. Name every column")
    frame = frame.set_axis(frame.index + 2).fillna("").map(str.strip)
    frame = frame[(frame != "").any(axis=1)]
    for name in frame.columns[: frame.columns.get_loc("epoch")]:
        if name.startswith("Unnamed: ") and frame[name].nunique() > 1:  # pandas writes its row numbers so.
            raise InputError(f"{path}:1: a column before epoch has no name. Name it, or delete it")
        numbers = pandas.to_numeric(frame[name], errors="coerce")
        texts = frame[name][~numpy.isfinite(numbers)]
        if texts.empty:
            frame[name] = numbers
        elif len(texts) == 1 and numbers.count():  # It would turn the range into a list of names.
            line, text = next(texts.items())
            raise InputError(f"{path}:{line}: {name} is {text[:40]!r}, among numbers. Write a number")
    for name in MEASURES:
        frame[name] = [_measure(name, text, f"{path}:{line}") for line, text in frame[name].items()]
    # Scores from before any training are no trial's.
    frame = frame[frame["epoch"] > 0]
    if frame["validation_score"].isna().all():
        raise InputError(f"{path}: no row has a validation_score. {_FORMAT}")
    return frame


def _measure(name: str, text: str, place: str) -> float:
    try:
        number = float(text or "nan")
    except ValueError:
        raise InputError(f"{place}: {name} is {text[:40]!r}. Write a number, or nan") from None
    if name == "epoch" and not 0 <= number < math.inf:
        raise InputError(f"{place}: epoch is {text!r}. Write a number from 0 up")
    return number if math.isfinite(number) else math.nan


def _space(column: "pandas.Series[Any]") -> Choice | Range:
    if not pandas.api.types.is_numeric_dtype(column):
        return Choice(sorted(set(column)))
    low, high = float(column.min()), float(column.max())
    return Range(low, high, log=low > 0 and high / low >= LOG_SCALE_SPAN)
