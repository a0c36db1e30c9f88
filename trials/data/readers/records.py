"""Reads rows that each carry their own keys: JSON objects, and a loader's dicts."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from trials.data.columns import ColumnFinder, folded
from trials.data.errors import excerpt
from trials.data.table import ABSENT, Origin, PlacedRow, Table


def read_records(
    origin: Origin, records: Callable[[], Iterator[tuple[str, Any]]], finder: ColumnFinder
) -> Table:
    """Makes a table of `records`, which gives each place and row. The first decides the optional roles."""

    def keys_of(place: str, record: Any) -> tuple[Any, ...]:
        if not isinstance(record, Mapping):
            raise origin.error(f"a row must be an object with named fields, not {excerpt(record)}.", place)
        return tuple(record)

    def columns_of(place: str, keys: tuple[Any, ...]) -> dict[str, str]:
        return finder.find([key for key in keys if isinstance(key, str)], place)

    first = next(records(), None)
    if first is None:
        raise origin.error("there are no rows.")
    first_columns = columns_of(first[0], keys_of(*first))
    if finder.rows_may_differ:
        found: dict[tuple[Any, ...], dict[str, str]] = {}
        for place, record in records():
            if (keys := keys_of(place, record)) not in found:
                found[keys] = columns_of(place, keys)
                first_columns = first_columns | found[keys]

    def same_columns_of(place: str, keys: tuple[Any, ...]) -> dict[str, str]:
        if finder.rows_may_differ:
            return columns_of(place, keys)
        present = {folded(str(key)) for key in keys}
        for column in first_columns.values():
            if folded(column) not in present:
                raise origin.error(f"this row lacks {column!r}, which the first row has. Add it.", place)
        columns = columns_of(place, keys)
        for role, column in columns.items():
            if role not in first_columns:
                raise origin.error(f"this row has {column!r}, which the first lacks. Give it in all.", place)
        return columns

    def rows() -> Iterator[PlacedRow]:
        last_keys, columns = None, first_columns
        for place, record in records():
            keys = keys_of(place, record)
            if keys != last_keys:
                last_keys, columns = keys, same_columns_of(place, keys)
            yield place, [record[columns[role]] if role in columns else ABSENT for role in first_columns]

    return Table(origin, first_columns, rows)
