"""Reads the classes of a file that has a column of 0 or 1 for each."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from trials.data.columns import ColumnFinder
from trials.data.table import PlacedRow, Table
from trials.spec import Role


class LabelColumnFinder(ColumnFinder):
    """Takes the columns named in `data.labels`, where a file has no column for the last role, its classes."""

    def __init__(
        self, roles: Sequence[Role], mapped: Mapping[str, str], has_header: bool, labels: Sequence[str]
    ) -> None:
        super().__init__(roles, mapped, has_header)
        self._role = roles[-1].name
        self._labels = {} if self._role in mapped else {f"{self._role} {name}": name for name in labels}
        spread = [*roles[:-1], *(Role(name, "classes") for name in self._labels)]
        self._spread = ColumnFinder(spread, {**mapped, **self._labels})

    def count_missing(self, header: Sequence[str]) -> int:
        return 0 if self._is_spread(header) else super().count_missing(header)

    def find(self, header: Sequence[str], place: str) -> dict[str, str]:
        return self._spread.find(header, place) if self._is_spread(header) else super().find(header, place)

    def how_to_name(self, role: str) -> str:
        if role != self._role:
            return super().how_to_name(role)
        spread = "If each class has a column of 0 or 1, list exactly those columns in data.labels."
        return f"{spread} Otherwise set data.columns.{role} to the right one."

    def joined(self, table: Table) -> Table:
        """Returns the table with one cell for the classes, which maps each to its 0 or 1."""
        if self._role in table.columns:
            return table
        columns = {role: name for role, name in table.columns.items() if role not in self._labels}

        def rows() -> Iterator[PlacedRow]:
            for place, cells in table.rows():
                switches = ("" if cell is None else cell for cell in cells[len(columns) :])
                yield place, [*cells[: len(columns)], dict(zip(self._labels.values(), switches, strict=True))]

        return replace(table, columns=columns | {self._role: self._role}, rows=rows)

    def _is_spread(self, header: Sequence[str]) -> bool:
        return bool(self._labels and super().count_missing(header) and not self._spread.count_missing(header))
