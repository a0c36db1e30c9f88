"""Reads numbers written with a decimal point or a decimal comma."""

import re
import unicodedata
from collections.abc import Iterable
from typing import Any

import numpy as np

from trials.data.cells import as_text
from trials.data.errors import CellError, excerpt

MAX_FLOAT32 = float(np.finfo(np.float32).max)
MARK_NAMES = {".": "point", ",": "comma"}
# These may stand between thousands, for each decimal mark.
GROUPING = {".": re.compile(r"[, '\u2019]"), ",": re.compile(r"[. '\u2019]")}
FORMS = {
    mark: re.compile(
        rf"[+-]?(?=[{mark}]?\d)(?:[1-9]\d{{0,2}}(?:{grouping.pattern}\d{{3}})+|\d*)"
        rf"(?:[{mark}]\d*)?(?:[eE][+-]?\d+)?"
    )
    for mark, grouping in GROUPING.items()
}


def find_decimal_mark(cells: Iterable[Any], delimiter: str | None, earlier: str | None = None) -> str | None:
    """Returns the mark of the first unambiguous number, else an `earlier` file's, or None if in doubt."""
    has_comma = False
    for cell in cells:
        if isinstance(cell, str):
            marks = list(_readings(cell))
            if len(marks) == 1:
                return marks[0]
            has_comma = has_comma or "," in cell
    if earlier == ",":  # A point may only have been assumed.
        return earlier
    # Semicolons come from countries where 1.234 is a whole number.
    return None if has_comma or delimiter == ";" else "."


def as_number(cell: Any, mark: str | None) -> float:
    # A format's own numbers are spelled with a point, whatever the texts beside them use.
    number = _parse(as_text(cell), mark if isinstance(cell, str) else ".")
    if abs(number) > MAX_FLOAT32:
        raise CellError(f"is {excerpt(cell)}, which is too large for a 32-bit float. Scale the column down.")
    return float(np.float32(number)) + 0.0  # The sum turns -0 into 0.


def _parse(text: str, mark: str | None) -> float:
    if mark and (number := _reading(text, mark)) is not None:
        return number
    if not text.strip():
        raise CellError("has no number. Fill it in, or delete the row.")
    readings = _readings(text)
    if not readings:
        raise CellError(f"is {excerpt(text)}, which is not a finite number. Correct it, or delete the row.")
    if mark:
        raise CellError(
            f"is {excerpt(text)}, but the column is read with a decimal {MARK_NAMES[mark]}. "
            "Write all its numbers one way, and set data.decimal to that mark."
        )
    if readings["."] != readings[","]:
        raise CellError(
            f"is {excerpt(text)}, which may mean {readings['.']:g} or {readings[',']:g}. "
            'Set data.decimal to "." for the first or "," for the second.'
        )
    return readings["."]


def _readings(text: str) -> dict[str, float]:
    return {mark: number for mark in FORMS if (number := _reading(text, mark)) is not None}


def _reading(text: str, mark: str) -> float | None:
    plain = unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-").strip()
    if not FORMS[mark].fullmatch(plain):
        return None
    return float(GROUPING[mark].sub("", plain).replace(",", "."))
