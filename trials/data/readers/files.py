"""Chooses the reader for a file, and joins the files of a split."""

import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pyarrow as pa

from trials.data.columns import ColumnFinder
from trials.data.readers.arrow import read_arrow, read_parquet
from trials.data.readers.conll import read_conll
from trials.data.readers.delimited import read_delimited
from trials.data.readers.header import checked_delimiter
from trials.data.readers.json_file import read_json
from trials.data.readers.shards import CONLL_SUFFIXES, JSON_SUFFIXES, list_shards, suffix_of
from trials.data.readers.text_file import TextFile
from trials.data.table import ABSENT, Origin, PlacedRow, Table, check_same_roles
from trials.errors import suggestion

GZIP_MARK = b"\x1f\x8b"
PARQUET_MARK = b"PAR1"
ARROW_FILE_MARK = b"ARROW1"
REFUSED_MARKS = {
    b"PK\x03\x04": "this is a spreadsheet or a zip archive. Save the sheet as CSV UTF-8, or unzip it.",
    b"\xd0\xcf\x11\xe0": "this is an Excel workbook. Save the sheet as CSV UTF-8.",
    b"```": "this starts with a Markdown code fence. Remove the lines that start with ```.",
    b"%PDF-": "this is a PDF. Save the data as CSV, TSV, JSON Lines or Parquet.",
}
JSON_START = re.compile(r'\s*[\[{]\s*["{]')
MAX_SHARD_WARNINGS = 5
USUAL_DELIMITERS = {".csv": ",", ".tsv": "\t"}


def read_files(
    key: str, entries: Sequence[str], finder: ColumnFinder, encoding: str | None, delimiter: str | None
) -> Table:
    """Reads files, folders and globs as one table. Each row keeps its own file and line as its place."""
    origin = Origin(entries[0] + (f" and {len(entries) - 1} more" if entries[1:] else ""), key)
    warnings: list[str] = []
    paths = list_shards(origin, entries, warnings)
    shards = [read_file(Origin(str(path), key), finder, encoding, delimiter) for path in paths]
    first = shards[0]
    for shard in shards[1:]:
        if not finder.rows_may_differ:
            check_same_roles(first, shard, "shard")
        if any(shard.class_names.get(role, []) != first.class_names.get(role, []) for role in first.columns):
            fix = "Save the shards with the same ClassLabel."
            raise shard.origin.error(f"its class names are not those of {first.origin.name}. {fix}")
    found = [warning for shard in shards for warning in shard.warnings]
    warnings += found[:MAX_SHARD_WARNINGS]
    if found[MAX_SHARD_WARNINGS:]:
        warnings.append(
            f"{origin.name}: the other shards have {len(found) - MAX_SHARD_WARNINGS:,} more warnings."
        )
    columns = {role: name for shard in shards for role, name in shard.columns.items()} | first.columns

    def rows() -> Iterator[PlacedRow]:
        for shard in shards:
            if list(shard.columns) == list(columns):
                yield from shard.rows()
                continue
            for place, cells in shard.rows():
                by_role = shard.by_role(cells)
                yield place, [by_role.get(role, ABSENT) for role in columns]

    return replace(
        first,
        origin=origin,
        columns=columns,
        rows=rows,
        delimiter=";" if any(shard.delimiter == ";" for shard in shards) else first.delimiter,
        warnings=warnings,
    )


def read_file(origin: Origin, finder: ColumnFinder, encoding: str | None, delimiter: str | None) -> Table:
    with _readable(origin):
        table = _read(origin, finder, encoding, delimiter)

    def rows() -> Iterator[PlacedRow]:
        with _readable(origin):
            yield from table.rows()

    return replace(table, rows=rows)


def _read(origin: Origin, finder: ColumnFinder, encoding: str | None, delimiter: str | None) -> Table:
    path = Path(origin.name)
    if not path.is_file():
        raise origin.error(_why_no_file(path, origin.key))
    with path.open("rb") as stream:
        start = stream.read(8)
    for mark, refusal in REFUSED_MARKS.items():
        if start.startswith(mark):
            raise origin.error(refusal)
    suffix = suffix_of(path)
    if start.startswith(PARQUET_MARK) or suffix == ".parquet":
        return read_parquet(origin, finder)
    if start.startswith(ARROW_FILE_MARK) or suffix == ".arrow":
        return read_arrow(origin, finder, is_stream=not start.startswith(ARROW_FILE_MARK))
    file = TextFile(origin, encoding, gzipped=start.startswith(GZIP_MARK))
    if delimiter is not None:
        delimiter = checked_delimiter(delimiter, f"{origin.option_prefix}delimiter")
    may_be_conll = (
        "tokens" in finder.roles and suffix not in JSON_SUFFIXES and not JSON_START.match(file.head)
    )
    if may_be_conll and (table := read_conll(file, finder, delimiter, suffix in CONLL_SUFFIXES)):
        return table
    looks_like_json = finder.has_header and file.head.lstrip().startswith(("{", "["))
    if suffix in JSON_SUFFIXES or (looks_like_json and suffix not in USUAL_DELIMITERS):
        return read_json(file, finder)
    return read_delimited(file, finder, delimiter, USUAL_DELIMITERS.get(suffix))


def _why_no_file(path: Path, key: str) -> str:
    if path.exists():
        return f"this is not a regular file. Set {key} to one file."
    neighbours = sorted(other.name for other in path.parent.glob("*") if other.is_file())
    return f"no such file. {suggestion(path.name, neighbours) if neighbours else f'Check {key}.'}"


@contextmanager
def _readable(origin: Origin) -> Iterator[None]:
    try:
        yield
    except PermissionError as error:
        raise origin.error("no permission to read the file.") from error
    except (OSError, EOFError, UnicodeError, zlib.error, pa.ArrowException) as error:
        raise origin.error(f"the file cannot be read, and may be damaged or cut short: {error}") from error
