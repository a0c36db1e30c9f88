"""Reads the rows to predict, through the readers of training."""

import hashlib
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trials.data.cells import as_text
from trials.data.columns import ColumnFinder
from trials.data.conversations.layouts import PromptFinder, column_roles, has_turns
from trials.data.conversations.messages import is_empty
from trials.data.conversations.nested import plain
from trials.data.conversations.turns import TurnError, prompt
from trials.data.errors import CellError
from trials.data.readers.files import read_file
from trials.data.table import ABSENT, Origin
from trials.errors import InputError, SettingError, suggestion
from trials.prediction.model_info import InferenceOptions, as_input
from trials.spec import Role
from trials.tasks import find_task

Row = dict[str, Any]
_KEPT = "kept "  # This starts the role of a column that is only copied.


@dataclass(frozen=True)
class ReadOptions:
    columns: dict[str, str] = field(default_factory=dict)  # Each role maps to its column.
    keep: Sequence[str] = ()
    encoding: str | None = None
    delimiter: str | None = None
    header: bool = True


class Input:
    """Reads an input file. It first checks every row, so that a bad one is found before hours of work."""

    def __init__(self, path: Path, options: InferenceOptions, reading: ReadOptions) -> None:
        self.path = path
        self._roles = {role.name: role for role in options.head.roles}
        self._has_turns = has_turns(options.head.roles)
        origin, names = Origin(str(path), "INPUT", option_prefix="--"), column_roles(options.head.roles)
        for name in reading.columns.keys() - names:
            raise InputError(
                f"--column: a {options.task} model has no role {name!r}. {suggestion(name, names)}"
            )
        with _without_config_keys():
            finder = (_PromptFinder if self._has_turns else _Finder)(options, reading)
            self._table = read_file(origin, finder, reading.encoding, reading.delimiter)
        # A column that has only a number goes by its role.
        self.columns = {
            role: name if self._table.has_header else role.replace(_KEPT, "column_")
            for role, name in self._table.columns.items()
        }
        self.warnings = list(self._table.warnings)
        self.count, self.fingerprint = self._check()

    def rows(self) -> Iterator[Row]:
        """Yields the rows by role, and raises at the end if they are not the rows that were checked."""
        digest = self._new_digest()
        for number, (_, row) in enumerate(self._placed_rows(), 1):
            digest.update(json.dumps(row).encode())
            if number > self.count:
                break
            yield row
        if digest.hexdigest() != self.fingerprint:
            raise InputError(f"{self.path}: it changed while it was being read. Run again with --restart")

    def for_model(self, row: Row) -> Row:
        return {role: value for role, value in row.items() if not role.startswith(_KEPT)}

    def _new_digest(self) -> Any:
        return hashlib.sha256(json.dumps(self.columns).encode())

    def _check(self) -> tuple[int, str]:
        digest, count, blanks, first_blank = self._new_digest(), 0, 0, ""
        main_role = next(role for role in self.columns if not role.startswith(_KEPT))
        for place, row in self._placed_rows():
            digest.update(json.dumps(row).encode())
            count += 1
            if self._is_blank(row, main_role, place):
                blanks, first_blank = blanks + 1, first_blank or place
        if not count:
            raise InputError(f"{self.path}: there are no rows.")
        if blanks:
            self.warnings.append(
                f"{first_blank}: column {self.columns[main_role]!r} is empty in {blanks:,} of {count:,} "
                "rows, first here. They are predicted as empty texts."
            )
        return count, digest.hexdigest()

    def _is_blank(self, row: Row, main_role: str, place: str) -> bool:
        if not self._has_turns:
            return not "".join(row[main_role]).strip()
        try:
            return all(map(is_empty, prompt(self.for_model(row))))
        except TurnError as error:
            raise InputError(self._error(error.role, error, place).problem) from None

    def _placed_rows(self) -> Iterator[tuple[str, Row]]:
        with _without_config_keys():
            for place, cells in self._table.rows():
                by_role = zip(self.columns, cells, strict=True)
                yield place, {role: self._clean(role, cell, place) for role, cell in by_role}

    def _clean(self, role: str, cell: Any, place: str) -> Any:
        try:
            if cell is ABSENT:
                return None
            if self._has_turns and not role.startswith(_KEPT):
                return plain(cell)  # The output shows the cell, and the predictor makes the prompt of it.
            return as_input(self._roles[role], cell) if role in self._roles else _copied(cell)
        except CellError as error:
            raise self._error(role, error, place) from None

    def _error(self, role: str, error: CellError, place: str) -> SettingError:
        return self._table.origin.error(f"column {self.columns[role]!r} {error}", place)


def _copied(cell: Any) -> Any:
    """Returns a cell that is only passed on, as plain JSON."""
    if isinstance(cell, list):
        return [_copied(item) for item in cell]
    if isinstance(cell, dict):
        return {str(key): _copied(item) for key, item in cell.items()}
    if isinstance(cell, float):
        return cell if math.isfinite(cell) else None
    if cell is None or isinstance(cell, int):
        return cell
    return as_text(cell if isinstance(cell, bytes) else str(cell))


class _ColumnFlags(ColumnFinder):
    no_header = "give --no-header"

    def how_to_number(self, role: str) -> str:
        return "Give --keep NUMBER." if role.startswith(_KEPT) else f"Give --column {role}=NUMBER."

    def how_to_name(self, role: str) -> str:
        return "Check --keep." if role.startswith(_KEPT) else f"Give --column {role}=NAME."


class _Finder(_ColumnFlags):
    """Takes a role's column by the name that it had in training, or else by the role's own."""

    def __init__(self, options: InferenceOptions, reading: ReadOptions) -> None:
        kept = {f"{_KEPT}{name}": name for name in reading.keep}
        roles = [*(Role(name, "text") for name in kept), *options.head.roles]
        # A model needs each column that it was trained on, unless its head can do without a required one.
        required = {role.name for role in find_task(options.task).roles if role.required}
        spare = required - {role.name for role in options.head.roles if role.required}
        taken = reading.columns.values()
        trained = {role: name for role, name in options.columns.items() if name not in taken}
        needed = {role: name for role, name in trained.items() if role not in spare}
        namings = [trained, needed, {role: role for role in options.columns if role not in spare}]
        self._finders = [_ColumnFlags(roles, naming | reading.columns | kept) for naming in namings]
        # The positions that the columns had in training say nothing of this file.
        super().__init__(roles, dict.fromkeys(needed, "") | reading.columns | kept, reading.header)

    def count_missing(self, header: Sequence[str]) -> int:
        return min(finder.count_missing(header) for finder in self._finders)

    def find(self, header: Sequence[str], place: str) -> dict[str, str]:
        return min(self._finders, key=lambda finder: finder.count_missing(header)).find(header, place)


class _PromptFinder(_ColumnFlags, PromptFinder):
    """Finds the kept columns apart, so that keeping one does not take it from the prompt."""

    finder_class = _ColumnFlags

    def __init__(self, options: InferenceOptions, reading: ReadOptions) -> None:
        PromptFinder.__init__(self, options.columns, reading.columns, reading.header)
        kept = {f"{_KEPT}{name}": name for name in reading.keep}
        self._kept = _ColumnFlags([Role(name, "text") for name in kept], kept)
        self.needed = [*self.needed, *kept]
        self.roles |= self._kept.roles

    def count_missing(self, header: Sequence[str]) -> int:
        return self._kept.count_missing(header) + super().count_missing(header)

    def find(self, header: Sequence[str], place: str) -> dict[str, str]:
        return self._kept.find(header, place) | super().find(header, place)

    def by_position(self, row: Sequence[str], place: str, usual: Mapping[str, str]) -> dict[str, str]:
        return self._kept.by_position(row, place, {}) | super().by_position(row, place, usual)

    def how_to_map(self) -> str:
        return "Give --column prompt=NAME."


@contextmanager
def _without_config_keys() -> Iterator[None]:
    try:
        yield
    except SettingError as error:
        raise InputError(error.problem) from error
