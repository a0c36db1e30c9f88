"""Reads JSON Lines and JSON arrays, one row at a time."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from decimal import Decimal
from functools import partial
from typing import Any, TextIO

from trials.data.columns import ColumnFinder
from trials.data.readers.records import read_records
from trials.data.readers.text_file import TextFile
from trials.data.table import Origin, Table

CHUNK_CHARACTERS = 1 << 18
MAX_ROW_LENGTH = 50_000_000
# A token split by the end of a chunk is reported at its start, at most this far back.
MAX_TOKEN_LENGTH = len(r"\ud83d\ude00")
SPACE = re.compile(r"[\s\ufeff]*")
OPEN_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+\\?\Z', re.DOTALL)
# Decimal keeps a label such as 1.10 as it is written.
DECODER = json.JSONDecoder(parse_float=Decimal)


def read_json(file: TextFile, finder: ColumnFinder) -> Table:
    return replace(read_records(file.origin, partial(_records, file), finder), warnings=file.warnings)


def _records(file: TextFile) -> Iterator[tuple[str, Any]]:
    with file.open() as stream:
        scanner = _Scanner(stream, file.origin)
        if scanner.take("["):
            yield from _array_items(scanner, file.origin)
            return
        while scanner.peek():
            place = file.origin.line(scanner.line)
            yield place, scanner.value(place)
            scanner.take(",")


def _array_items(scanner: "_Scanner", origin: Origin) -> Iterator[tuple[str, Any]]:
    item = 0
    while not scanner.take("]"):
        item += 1
        # The line alone is no help in a file that is all on one line.
        place = f"{origin.line(scanner.line)} (item {item})"
        yield place, scanner.value(place)
        if not scanner.take(",") and scanner.peek() != "]":
            raise origin.error("not valid JSON: a comma or the closing ] must follow this row.", place)
    if scanner.peek():
        fix = "Write one array of objects, or one object a line."
        raise origin.error(f"there is more after the array's closing ]. {fix}", origin.line(scanner.line))


class _Scanner:
    """Moves a window over a stream of JSON values, which the standard library can only parse whole."""

    def __init__(self, stream: TextIO, origin: Origin) -> None:
        self.line = 1
        self._stream = stream
        self._origin = origin
        self._window = ""
        self._position = 0

    def peek(self) -> str:
        """Returns the next character that is not a space, or nothing at the end."""
        while True:
            if space := SPACE.match(self._window, self._position):
                self._advance(space.end())
            if self._position < len(self._window) or not self._read_more():
                return self._window[self._position : self._position + 1]

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self._position += found
        return found

    def value(self, place: str) -> Any:
        while True:
            try:
                value, end = DECODER.raw_decode(self._window, self._position)
            except json.JSONDecodeError as error:
                if len(self._window) - self._position > MAX_ROW_LENGTH:
                    problem = f"this row is over {MAX_ROW_LENGTH:,} characters."
                elif _may_be_incomplete(error) and self._read_more():
                    continue
                else:
                    problem = _describe(error)
            except (ValueError, ArithmeticError, RecursionError):
                problem = "this row is nested too deeply, or has a huge number."
            else:
                self._advance(end)
                return value
            raise self._origin.error(problem, place)

    def _advance(self, position: int) -> None:
        self.line += self._window.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        rest = self._window[self._position :]
        more = self._stream.read(max(CHUNK_CHARACTERS, len(rest)))
        self._window, self._position = rest + more, 0
        return bool(more)


def _may_be_incomplete(error: json.JSONDecodeError) -> bool:
    return len(error.doc) - error.pos <= MAX_TOKEN_LENGTH or bool(OPEN_STRING.match(error.doc, error.pos))


def _describe(error: json.JSONDecodeError) -> str:
    rest = error.doc[error.pos : error.pos + 20]
    where = repr(rest) if rest else "the end of the file"
    problem = error.msg.removesuffix(" at")
    return f"not valid JSON: {problem[0].lower()}{problem[1:]} at {where}. Correct the row that starts here."
