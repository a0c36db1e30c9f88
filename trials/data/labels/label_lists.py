"""Reads the cells of a column in which a row has any number of classes."""

import ast
import csv
import json
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from trials.data.cells import PRINTED_LIST, as_list, as_text
from trials.data.errors import CellError, NoLabel, excerpt

# In order of precedence, since a name holds a comma more often than a bar.
SEPARATORS = ("|", "\n", ";", ",")
NUMBER = r"[-+]?[0-9]+(?:\.[0-9]*)?(?:e[-+]?[0-9]+)?|true|false"
NUMBERS = re.compile(rf"(?:{NUMBER})(?:\s+(?:{NUMBER}))+", re.IGNORECASE)
BRACKETS = ("[]", "()", "{}")
SWITCHES = {"true": 1.0, "false": 0.0}


@dataclass(frozen=True)
class ListForm:
    """Says how a whole column writes its classes."""

    separator: str | None = None
    width: int | None = None  # of its vectors, if it has a 0 or a 1 for each class
    are_digits_joined: bool = False  # as in 0101

    def items(self, cell: Any, known: Collection[str] = ()) -> list[Any]:
        """Returns a cell's items. A text that is one of the `known` classes stays whole."""
        found = _listed(cell, known)
        if self.are_digits_joined and isinstance(found, str):
            return list(found)
        if not isinstance(found, str):
            return found
        parts = found.split(self.separator) if self.separator else [found]
        if len(parts) == 1 and NUMBERS.fullmatch(found):
            return found.split()
        return [part.strip() for part in parts if part.strip()]

    def positions(self, cell: Any) -> list[int]:
        """Returns where a vector has its ones."""
        items = self.items(cell)
        if items and len(items) != self.width:
            problem = f"has {len(items)} numbers, but the column is read as {self.width} of 0 or 1 a row"
            raise CellError(f"{problem}. Give every row one for each class, or list its classes by name.")
        return [at for at, item in enumerate(items) if _is_set(item, at)]


def find_form(
    cells: Callable[[], Iterable[Any]], known: Collection[str], earlier: ListForm | None
) -> ListForm:
    """Decides a column's form from all its cells. `earlier` is that of the training data."""
    present: set[str] = set()
    for cell in cells():
        with suppress(CellError):
            if isinstance(text := _listed(cell, known), str):
                present.update(separator for separator in SEPARATORS if separator in text)
    form = ListForm(next((separator for separator in SEPARATORS if separator in present), None))
    if width := _joined_digits(cells()):
        return ListForm(None, width, are_digits_joined=True)
    widths: dict[int, None] = {}
    has_repeats, are_shares = False, True
    for cell in cells():
        with suppress(CellError):
            numbers = [_number(item) for item in form.items(cell, known)]
            if None in numbers:
                return form
            widths |= {len(numbers): None} if numbers else {}
            has_repeats |= len(set(numbers)) < len(numbers)
            are_shares &= all(0 <= (number or 0) <= 1 for number in numbers)
    if not widths:
        return form
    # As ids, [0, 1] and [1, 0] in every row would say nothing, and [0, 0, 1] would repeat a class.
    is_even = len(widths) == 1 and min(widths) > 1
    is_likely = is_even and are_shares and (earlier is None or earlier.width is not None)
    if is_likely or (has_repeats and (is_even or are_shares)):
        return ListForm(form.separator, earlier.width if earlier and earlier.width else next(iter(widths)))
    return form


def _joined_digits(cells: Iterable[Any]) -> int | None:
    """Returns the width of vectors such as 0101. Without a leading zero, they may be ids."""
    widths, has_leading_zero = set(), False
    for cell in cells:
        if not isinstance(cell, str) or not re.fullmatch(r"([01]{3,})?", text := cell.strip()):
            return None
        widths |= {len(text)} - {0}
        has_leading_zero |= text.startswith("0")
    return max(widths) if has_leading_zero else None


def _is_set(item: Any, name: object) -> bool:
    if (number := _number(item)) not in (0, 1):
        raise CellError(
            f"has {excerpt(item)} for the class {excerpt(name)}. Give 1 if the row has it, or else 0."
        )
    return number == 1


def _number(item: Any) -> float | None:
    text = as_text(item).strip().lower()
    return (SWITCHES[text] if text in SWITCHES else float(text)) if re.fullmatch(NUMBER, text) else None


def _listed(cell: Any, known: Collection[str]) -> list[Any] | str:
    """Returns a cell's items, or the text that a separator has to split."""
    if isinstance(cell, Mapping):
        if cell and all(_number(switch) == -1 for switch in cell.values()):
            raise NoLabel(-1)
        return [name for name, switch in cell.items() if switch is not None and _is_set(switch, name)]
    if isinstance(cell, list | tuple | set | frozenset | np.ndarray):
        return list(cell)
    if isinstance(cell, int):
        return [cell]
    text = as_text(cell).strip()
    if text in known:
        return [text]
    if text == "set()":
        return []
    if text[:1] + text[-1:] not in BRACKETS:
        if re.match(r"""\[['"]""", text):
            raise CellError(f"holds a broken list, {excerpt(text)}. Write it as JSON, or as a|b.")
        return text
    inside = text[1:-1].strip()
    if "'" not in inside and '"' not in inside and ":" not in inside:
        return text if set(inside) & set(text[0] + text[-1]) else re.sub(r"\s*\n\s*", " ", inside)
    if PRINTED_LIST.fullmatch(f"[{inside}]"):
        return as_list(f"[{inside}]")
    for parse in (json.loads, ast.literal_eval):
        with suppress(SyntaxError, ValueError, TypeError, RecursionError):
            return _listed(parse(text), known)
    if (
        text[0] == "{" and ":" not in inside and "'" not in inside[:1]
    ):  # SQL quotes only some of an array's items.
        return next(csv.reader([inside]))
    if inside[0] in "'\"":
        raise CellError(f"holds a broken list, {excerpt(text)}. Write it as JSON, or as a|b.")
    return inside
