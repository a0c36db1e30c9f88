"""Chooses the reader for a file."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pyarrow as pa

from trials.data.columns import ColumnFinder
from trials.data.readers.arrow import read_parquet
from trials.data.readers.delimited import read_delimited
from trials.data.readers.json_file import read_json
from trials.data.readers.text_file import TextFile
from trials.data.table import Origin, PlacedRow, Table
from trials.errors import suggestion

GZIP_MARK = b"\x1f\x8b"
PARQUET_MARK = b"PAR1"
REFUSED_MARKS = {
    b"PK\x03\x04": "this is a spreadsheet or a zip archive. Save the sheet as CSV UTF-8, or unzip it.",
    b"\xd0\xcf\x11\xe0": "this is an Excel workbook. Save the sheet as CSV UTF-8.",
    b"```": "this starts with a Markdown code fence. Remove the lines that start with ```.",
    b"%PDF-": "this is a PDF. Save the data as CSV, TSV, JSON Lines or Parquet.",
}
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
USUAL_DELIMITERS = {".csv": ",", ".tsv": "\t"}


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
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if start.startswith(PARQUET_MARK) or suffix == ".parquet":
        return read_parquet(origin, finder)
    file = TextFile(origin, encoding, gzipped=start.startswith(GZIP_MARK))
    looks_like_json = file.head.lstrip().startswith(("{", "["))
    if suffix in JSON_SUFFIXES or (looks_like_json and suffix not in USUAL_DELIMITERS):
        return read_json(file, finder)
    return read_delimited(file, finder, delimiter, USUAL_DELIMITERS.get(suffix, ","))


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
