"""Writes the finished rows in the format that the output's name asks for."""

import csv
import json
import os
import re
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from orchestrator.predicting.journal import Record
from trials.errors import InputError

Records = Callable[[], Iterator[Record]]
PARQUET_ROWS = 4096
_FORMULA = re.compile(r"[\t\r\n]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
# A spreadsheet turns these into a number, date or time: 007, 1e5, 1.10, 3/4, 12:30, 50%, (5), Mar 1.
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}"
_CONVERTED = re.compile(rf"(?=\D*\d)([\d\s.,:/%()$€£+-]|(?<=\d)e|\b[ap]m\b|(?<=\d)[ap]m|{_MONTH})++", re.I)
_SHOWN_AS_WRITTEN = re.compile(r"0|-?[1-9]\d{0,10}|-?(0|[1-9]\d{0,4})\.\d{0,4}[1-9]")


def check_output(output: Path, given_input: Path) -> None:
    if output.is_dir():
        raise InputError(f"--output: {output} is a folder. Name a file, such as {output / 'results.jsonl'}")
    if output.suffix.lower() not in _WRITERS:
        raise InputError(f"--output: the name {output.name} gives no format. End it in {', '.join(_WRITERS)}")
    if output.exists() and given_input.exists() and output.samefile(given_input):
        raise InputError(f"--output: {output} is the input. Choose another name")
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"--output: cannot make the folder {output.parent}: {error.strerror}") from error
    if not os.access(output.parent, os.W_OK):
        raise InputError(f"--output: no permission to write in {output.parent}. Choose another folder")


def write_output(output: Path, records: Records) -> None:
    """Writes the output so that it appears whole or not at all."""
    temporary = output.with_name(f".{output.name}.tmp")
    try:
        _WRITERS[output.suffix.lower()](temporary, records)
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        temporary.replace(output)
    finally:
        temporary.unlink(missing_ok=True)


def spreadsheet_cell(value: Any) -> Any:
    """Puts an apostrophe before a text that a spreadsheet would run or convert."""
    if isinstance(value, list | dict | bool):
        return json.dumps(value, ensure_ascii=False)
    if not isinstance(value, str) or _SHOWN_AS_WRITTEN.fullmatch(value):
        return value
    return f"'{value}" if _FORMULA.match(value) or _CONVERTED.fullmatch(value) else value


def _names(records: Records) -> list[str]:
    """Returns the column names of a row that has results, if any has, with `error` last."""
    fullest = next((record for record in records() if "error" not in record), None) or next(records())
    return [*(name for name in fullest if name != "error"), "error"]


def _write_lines(path: Path, records: Records) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(f"{_as_json(record)}\n" for record in records())


def _write_array(path: Path, records: Records) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(f"{',' if at else '['}\n{_as_json(record)}" for at, record in enumerate(records()))
        file.write("\n]\n")


def _as_json(record: Record) -> str:
    # Some readers end a line at these.
    text = json.dumps(record, ensure_ascii=False)
    return re.sub("[\x85\u2028\u2029]", lambda found: f"\\u{ord(found[0]):04x}", text)


def _write_delimited(delimiter: str, path: Path, records: Records) -> None:
    names = _names(records)
    # Excel needs the mark to read UTF-8. Quoted, a text stays whole where the separator is a semicolon.
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerow(map(spreadsheet_cell, names))
        writer = csv.writer(file, delimiter=delimiter, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerows([spreadsheet_cell(record.get(name)) for name in names] for record in records())


def _write_parquet(path: Path, records: Records) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    names = _names(records)

    def chunks() -> Iterator[dict[str, list[Any]]]:
        left = records()
        while some := list(islice(left, PARQUET_ROWS)):
            yield {name: [record.get(name) for record in some] for name in names}

    try:
        # A column may be empty for many rows before its type shows.
        schemas = [pa.schema({"error": pa.string()}), *{pa.table(chunk).schema for chunk in chunks()}]
        types = pa.unify_schemas(schemas, promote_options="permissive")
        schema = pa.schema([types.field(name) for name in names])
        with pq.ParquetWriter(path, schema) as writer:
            for chunk in chunks():
                writer.write_table(pa.table(chunk, schema))
    except (pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError, OverflowError) as error:
        raise InputError(
            f"--output: Parquet needs one type in each kept column ({error}). Write .jsonl instead. "
            "To keep the finished rows, first rename FILE.parquet.partial to FILE.jsonl.partial"
        ) from error


_WRITERS: dict[str, Callable[[Path, Records], None]] = {
    ".jsonl": _write_lines,
    ".json": _write_array,
    ".csv": partial(_write_delimited, ","),
    ".tsv": partial(_write_delimited, "\t"),
    ".parquet": _write_parquet,
}
