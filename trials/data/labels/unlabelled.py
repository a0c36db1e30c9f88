"""Knows the marks that data sets put where a row has no label."""

import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any

from trials.data.cells import as_list, as_text
from trials.data.columns import ColumnFinder, is_answer
from trials.data.errors import CellError, excerpt
from trials.data.table import ABSENT, Table

NUMBER_MARK = re.compile(r"-(1|100|9{2,4})([.,]0+)?")
TEXT_MARKS = {"-", "?", "nan", "n/a", "#n/a", "<na>", "null", "\\n", "unlabeled", "unlabelled"}
# Among words, each of these is more often a class.
WEAK_MARKS = {"na", "none", "unknown"}
MIN_SCALE_VALUES = 3
LEFT_OUT = "it has no labels, so it is left out."


def is_mark(label: str) -> bool:
    return bool(NUMBER_MARK.fullmatch(label)) or label.casefold() in TEXT_MARKS | WEAK_MARKS


def likely_marks(labels: Collection[str]) -> list[str]:
    """Returns the labels that may stand for none, given the others. -1 and 1 alone are two classes."""
    others = [label for label in labels if not is_mark(label)]
    numbers = [float(label) for label in others if re.fullmatch(r"[-+]?[0-9]+(\.[0-9]+)?", label)]

    def is_likely(mark: str) -> bool:
        if NUMBER_MARK.fullmatch(mark):
            return min(numbers, default=0) >= 0 and (numbers != [1] or len(others) > 1)
        if mark.casefold() in WEAK_MARKS:
            return len(numbers) == len(others)
        return mark != "-" or "+" not in others

    return [label for label in labels if is_mark(label) and is_likely(label)]


def hidden_answer(table: Table, finder: ColumnFinder, labels: Collection[str] = ()) -> tuple[str, str] | None:
    """Returns the first row's place and mark, if the split hides every answer, as benchmarks do.

    `labels` are known to be true ones.
    """
    answers = [
        (at, name) for at, (role, name) in enumerate(table.columns.items()) if is_answer(finder.roles[role])
    ]
    kinds, first = [finder.roles[role].kind for role in table.columns], None
    for place, cells in table.rows():
        marks = [_marks(cells[at], kinds[at]) for at, _ in answers]
        if not answers or not all(each is not None and not each & set(labels) for each in marks):
            return None
        first = first or (place, f"column {answers[0][1]!r} is {min(marks[0] or ['empty'])}")
    return first


def _marks(cell: Any, kind: str) -> set[str] | None:
    """Returns the marks in a cell, of which an empty one has none, or None if it has anything else."""
    if cell is ABSENT:
        return None
    with suppress(CellError):
        if kind == "reply":  # -1 may be the answer to a question.
            return None if as_text(cell).strip() else set()
        items = {as_text(item) for item in as_list(cell)} - {""}
        return items if all(map(NUMBER_MARK.fullmatch, items)) else None
    return None


class NumberMarks:
    """Watches a column of numbers for one such as -1 that lies under a scale from 0."""

    def __init__(self) -> None:
        self._places: dict[float, str] = {}  # of the first two negative numbers
        self._count = 0
        self._scale: set[float] = set()

    def noted(self, number: float, place: str) -> float:
        if number < 0:
            self._count += 1
            if len(self._places) < 2:
                self._places.setdefault(number, place)
        elif len(self._scale) < MIN_SCALE_VALUES:
            self._scale.add(number)
        return number

    def warnings(self, column: str) -> Iterator[str]:
        for number, place in self._places.items():
            is_lone = len(self._places) == 1 and len(self._scale) == MIN_SCALE_VALUES
            if is_lone and NUMBER_MARK.fullmatch(f"{number:g}"):
                yield (
                    f"{place}: column {excerpt(column)} is {number:g} in {self._count:,} rows, first "
                    "here, and has no other negative number. It is read as a value. "
                    "If it stands for none, delete those rows."
                )
