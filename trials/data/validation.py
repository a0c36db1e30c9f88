"""Checks a table's rows, and gives them as clean values."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from trials.data.cells import as_label, as_list, as_text
from trials.data.errors import CellError, excerpt
from trials.data.labels import Labels
from trials.data.numbers import as_number, find_decimal_mark
from trials.data.table import Table
from trials.errors import SettingError
from trials.spec import Role

TOTAL_NAMES = {"total", "totals", "grand total", "sum"}


class RowChecker:
    def __init__(self, roles: Sequence[Role], decimal: str | None, warnings: list[str]) -> None:
        self.labels = Labels()
        self._roles = roles
        self._decimal = decimal
        self._last_mark: str | None = None
        self._warnings = warnings

    def rows(self, table: Table, is_training: bool) -> Iterator[list[Any]]:
        """Yields each row's values, with labels by name. Only training rows may bring new labels."""
        converters = [self._converter(table, index, is_training) for index in range(len(self._roles))]
        columns = list(table.columns.values())
        lists = [index for index, role in enumerate(self._roles) if role.kind in ("words", "tags")]
        texts = [index for index, role in enumerate(self._roles) if role.kind in ("text", "words")]
        blanks: Counter[int] = Counter()
        first_blanks: dict[int, str] = {}
        count = 0
        for place, cells in table.rows():
            row: list[Any] = []
            try:
                for convert, cell in zip(converters, cells, strict=True):
                    row.append(convert(cell, place))
            except CellError as error:
                raise table.origin.error(f"column {columns[len(row)]!r} {error}", place) from None
            if lists and len({len(row[index]) for index in lists}) > 1:
                lengths = " and ".join(f"{len(row[index])} in {columns[index]!r}" for index in lists)
                raise table.origin.error(f"each word needs one tag, but there are {lengths}.", place)
            for index in texts:
                if not row[index] or (isinstance(row[index], str) and row[index].isspace()):
                    blanks[index] += 1
                    first_blanks.setdefault(index, place)
            count += 1
            yield row
        if not count:
            raise table.origin.error("there are no rows.")
        for index, first in sorted(first_blanks.items()):
            empty = f"column {columns[index]!r} is empty in"
            if blanks[index] == count:
                fix = f"Set data.columns.{self._roles[index].name} to the right one, or remove the column."
                raise table.origin.error(f"{empty} every row. {fix}")
            share = f"{blanks[index]:,} of {count:,} rows"
            self._warnings.append(f"{first}: {empty} {share}, first here. They are kept.")
        if _looks_like_total(row):
            self._warnings.append(f"{place}: this last row looks like a total. If it is one, delete it.")
        self._check_label_count(table)

    def _check_label_count(self, table: Table) -> None:
        for role in self._roles:
            if role.kind in ("class", "tags") and len(found := list(self.labels.first_places)) < 2:
                key = f"data.columns.{role.name}"
                raise SettingError(
                    key,
                    f"{table.origin.name}: training needs at least 2 labels, but column "
                    f"{table.columns[role.name]!r} has only {excerpt(found)}. "
                    f"Add rows with another, or set {key} to the right column.",
                )

    def _converter(self, table: Table, index: int, is_training: bool) -> Callable[[Any, str], Any]:
        """Returns the function that takes a column's raw cell and its place, and gives the clean value."""
        role = self._roles[index]
        if role.kind == "text":
            return lambda cell, _: as_text(cell)
        if role.kind == "words":
            return lambda cell, _: [as_text(word) for word in as_list(cell)]
        if role.kind == "number":
            column = (cells[index] for _, cells in table.rows())
            mark = self._decimal or find_decimal_mark(column, table.delimiter, self._last_mark)
            self._last_mark = mark
            return lambda cell, _: as_number(cell, mark)
        class_names = table.class_names.get(role.name)
        if class_names and is_training:
            self.labels.declare(class_names)

        def label(cell: Any, place: str) -> str:
            name = as_label(cell, class_names)
            if is_training:
                self.labels.first_places.setdefault(name, place)
            else:
                self.labels.check(name)
            return name

        return (
            label
            if role.kind == "class"
            else lambda cell, place: [label(tag, place) for tag in as_list(cell)]
        )


def _looks_like_total(row: list[Any]) -> bool:
    names = {value.strip(": ").casefold() for value in row if isinstance(value, str)}
    return any(isinstance(value, float) for value in row) and bool(names & TOTAL_NAMES)
