"""Checks a table's rows, and gives them as clean values."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from trials.data.cells import as_label, as_list, as_text
from trials.data.errors import CellError
from trials.data.labels import Labels
from trials.data.numbers import as_number, find_decimal_mark
from trials.data.table import Table
from trials.spec import Role

TOTAL_NAMES = {"total", "totals", "grand total", "sum"}
# Takes a raw cell and its place.
Converter = Callable[[Any, str], Any]


class RowChecker:
    def __init__(self, roles: Sequence[Role], decimal: str | None, warnings: list[str]) -> None:
        self.labels = Labels()
        self._roles = roles
        self._decimal = decimal
        self._last_mark: str | None = None
        self._warnings = warnings

    def rows(self, table: Table, is_training: bool) -> Iterator[list[Any]]:
        """One value for each role, with labels by name. Only training rows may bring new labels."""
        converters = [self._converter(table, index, is_training) for index in range(len(self._roles))]
        columns = list(table.columns.values())
        lists = [index for index, role in enumerate(self._roles) if role.kind in ("words", "tags")]
        blanks = {
            index: _Blanks() for index, role in enumerate(self._roles) if role.kind in ("text", "words")
        }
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
            for index, tally in blanks.items():
                tally.see(row[index], place)
            count += 1
            yield row
        if not count:
            raise table.origin.error("there are no rows.")
        for index, tally in blanks.items():
            self._report_blanks(table, self._roles[index], tally, count)
        if _looks_like_total(row):
            self._warnings.append(f"{place}: this last row looks like a total. If it is one, delete it.")

    def _report_blanks(self, table: Table, role: Role, blanks: "_Blanks", rows: int) -> None:
        column = table.columns[role.name]
        if blanks.count == rows:
            raise table.origin.error(
                f"column {column!r} is empty in every row. "
                f"Set data.columns.{role.name} to the right one, or remove the column."
            )
        if blanks.count:
            self._warnings.append(
                f"{blanks.first_place}: column {column!r} is empty in {blanks.count:,} of {rows:,} rows, "
                "first here. They are kept."
            )

    def _converter(self, table: Table, index: int, is_training: bool) -> Converter:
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
                self.labels.learn(name, place)
            else:
                self.labels.check(name)
            return name

        if role.kind == "class":
            return label
        return lambda cell, place: [label(tag, place) for tag in as_list(cell)]


def _looks_like_total(row: list[Any]) -> bool:
    names = {value.strip(": ").casefold() for value in row if isinstance(value, str)}
    return any(isinstance(value, float) for value in row) and bool(names & TOTAL_NAMES)


class _Blanks:
    """Counts a column's empty texts."""

    def __init__(self) -> None:
        self.count = 0
        self.first_place = ""

    def see(self, value: str | list[str], place: str) -> None:
        if not value or (isinstance(value, str) and value.isspace()):
            self.count += 1
            self.first_place = self.first_place or place
