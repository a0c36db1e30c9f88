"""Reads the rows to predict, through the readers of training."""

import hashlib
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trials.data.cells import as_list, as_text
from trials.data.columns import ColumnFinder
from trials.data.errors import CellError
from trials.data.readers.files import read_file
from trials.errors import InputError, SettingError, suggestion
from trials.prediction.model_info import InferenceOptions
from trials.spec import DataSource, Role

Row = dict[str, Any]
_KEPT = "kept "  # starts the role of a column that is only copied
# The readers name config keys, where this command has options.
_OPTIONS = {
    r" Set data\.columns\.kept .*? to the right one\.": " Check --keep.",
    r"Set data\.columns\.(\w+) to the right one": r"Give --column \1=NAME",
    r"data\.(encoding|delimiter)": r"--\1",
    r"data\.files\.input": "INPUT",
}


@dataclass(frozen=True)
class ReadOptions:
    columns: dict[str, str] = field(default_factory=dict)  # role -> column
    keep: Sequence[str] = ()
    encoding: str | None = None
    delimiter: str | None = None


class Input:
    """Every row is checked when it is opened, so that a bad one is found before hours of work."""

    def __init__(self, path: Path, usage: InferenceOptions, reading: ReadOptions) -> None:
        self.path = path
        self._kinds = {role.name: role.kind for role in usage.roles}
        source = DataSource("", {"input": str(path)}, encoding=reading.encoding, delimiter=reading.delimiter)
        with _naming_options():
            self._table = read_file("input", source, _Finder(usage, reading))
        self.columns = self._table.columns
        self.warnings = [_with_options(warning) for warning in self._table.warnings]
        self.count, self.fingerprint = self._check()

    def rows(self) -> Iterator[Row]:
        """By role. Raises at the end if they are not the rows that were checked."""
        digest = self._new_digest()
        for number, (_, row) in enumerate(self._placed_rows(), 1):
            digest.update(json.dumps(row).encode())
            if number > self.count:
                break
            yield row
        if digest.hexdigest() != self.fingerprint:
            raise InputError(f"{self.path}: it changed while it was being read. Run again with --restart")

    def for_model(self, row: Row) -> Row:
        return {role: value for role, value in row.items() if role in self._kinds}

    def _new_digest(self) -> Any:
        return hashlib.sha256(json.dumps(self.columns).encode())

    def _check(self) -> tuple[int, str]:
        digest, count, blanks, first_blank = self._new_digest(), 0, 0, ""
        main_role = next(iter(self._kinds))
        for place, row in self._placed_rows():
            digest.update(json.dumps(row).encode())
            count += 1
            if not "".join(row[main_role]).strip():
                blanks, first_blank = blanks + 1, first_blank or place
        if not count:
            raise InputError(f"{self.path}: there are no rows.")
        if blanks:
            self.warnings.append(
                f"{first_blank}: column {self.columns[main_role]!r} is empty in {blanks:,} of {count:,} "
                "rows, first here. They are predicted as empty texts."
            )
        return count, digest.hexdigest()

    def _placed_rows(self) -> Iterator[tuple[str, Row]]:
        with _naming_options():
            for place, cells in self._table.rows():
                row = {}
                for role, cell in zip(self.columns, cells, strict=True):
                    try:
                        row[role] = self._clean(role, cell)
                    except CellError as error:
                        raise self._table.origin.error(
                            f"column {self.columns[role]!r} {error}", place
                        ) from None
                yield place, row

    def _clean(self, role: str, cell: Any) -> Any:
        if role not in self._kinds:
            return _copied(cell)
        return [as_text(word) for word in as_list(cell)] if self._kinds[role] == "words" else as_text(cell)


def _copied(cell: Any) -> Any:
    """A cell that is only passed on, as plain JSON."""
    if isinstance(cell, list):
        return [_copied(item) for item in cell]
    if isinstance(cell, dict):
        return {str(key): _copied(item) for key, item in cell.items()}
    if isinstance(cell, float):
        return cell if math.isfinite(cell) else None
    if cell is None or isinstance(cell, int):
        return cell
    return as_text(cell if isinstance(cell, bytes) else str(cell))


class _Finder(ColumnFinder):
    """Takes a role's column by the name that it had in training, or else by the role's own."""

    def __init__(self, usage: InferenceOptions, reading: ReadOptions) -> None:
        names = [role.name for role in usage.roles]
        for role in reading.columns.keys() - names:
            raise InputError(
                f"--column: a {usage.task} model has no role {role!r}. {suggestion(role, names)}"
            )
        kept = {f"{_KEPT}{name}": name for name in reading.keep}
        roles = [*(Role(role, "text") for role in kept), *usage.roles]
        self._options = [
            ColumnFinder(roles, mapped | reading.columns | kept)
            for mapped in _namings(usage, reading.columns)
        ]

    def count_missing(self, header: Sequence[str]) -> int:
        return min(option.count_missing(header) for option in self._options)

    def find(self, header: Sequence[str], place: str) -> dict[str, str]:
        return min(self._options, key=lambda option: option.count_missing(header)).find(header, place)


def _namings(usage: InferenceOptions, given: Mapping[str, str]) -> list[dict[str, str]]:
    trained = {role: name for role, name in usage.columns.items() if name not in given.values()}
    if usage.task == "dual-encoder":  # it also embeds one side alone
        return [trained, {role: name for role, name in trained.items() if role == "text"}, {}]
    return [trained, {role: role for role in usage.columns}]


@contextmanager
def _naming_options() -> Iterator[None]:
    try:
        yield
    except SettingError as error:
        raise InputError(_with_options(error.problem)) from error


def _with_options(message: str) -> str:
    for key, option in _OPTIONS.items():
        message = re.sub(key, option, message)
    return message
