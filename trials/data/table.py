"""Defines what every reader gives: one split's raw rows, each with its place."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from trials.errors import SettingError

# It holds the place as a message gives it, such as `train.csv:14`, and one raw cell for each role.
PlacedRow = tuple[str, Sequence[Any]]
ABSENT: Any = object()  # This is the cell of a role that only other rows have.


@dataclass(frozen=True)
class Origin:
    name: str  # a file's path, or a description of a Hub dataset's or loader's split
    key: str  # the config key, or the command's argument, that names it
    option_prefix: str = "data."  # what the user writes before `encoding` or `delimiter`

    def error(self, problem: str, place: str | None = None) -> SettingError:
        return SettingError(self.key, f"{place or self.name}: {problem}")

    def line(self, number: int) -> str:
        return f"{self.name}:{number}"

    def numbered(self, rows: Iterable[Any]) -> Iterator[tuple[str, Any]]:
        return ((f"{self.name}, row {number}", row) for number, row in enumerate(rows, 1))


@dataclass(frozen=True)
class Table:
    origin: Origin
    columns: dict[str, str]  # role -> column, in the order of a row's cells
    rows: Callable[[], Iterator[PlacedRow]]  # each call starts again from the top
    class_names: dict[str, list[str]] = field(default_factory=dict)  # role -> ClassLabel names
    delimiter: str | None = None
    has_header: bool = True  # without one, `columns` holds positions from 1
    warnings: list[str] = field(default_factory=list)

    def by_role(self, cells: Sequence[Any]) -> dict[str, Any]:
        return {role: cell for role, cell in zip(self.columns, cells, strict=True) if cell is not ABSENT}


def check_same_roles(one: Table, another: Table, kind: str) -> None:
    """Refuses an optional role that only one of two splits or shards has."""
    for table, other in ((one, another), (another, one)):
        for role, column in table.columns.items():
            if role not in other.columns:
                problem = f"{other.origin.name}: no column named {column!r}, which {table.origin.name} has"
                raise SettingError(f"data.columns.{role}", f"{problem}. Give it in every {kind}, or in none.")
