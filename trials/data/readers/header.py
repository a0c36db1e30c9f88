"""Finds a delimited file's header and separator, under whatever stands above the table."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice

from trials.data.columns import ColumnFinder
from trials.data.readers.text_file import TextFile
from trials.errors import SettingError

MAX_HEADER_LINE = 50
MIN_AGREEMENT = 0.8  # This share of a file's first lines settles its form. The others are refused one by one.
DELIMITERS = ",;\t|"
TITLE_SKIPPED = "this is the header; the lines above it are not read."
SEPARATOR_LINE = re.compile(r'"?sep=(.)"?[,;\t ]*$', re.IGNORECASE)

NUMBER = re.compile(r"[-+]?[0-9]*[.,]?[0-9]+")
SENTENCE = re.compile(r"(\S+ +){3}\S|.* .*[.?!]$|.*[\u3002\uff01\uff1f]", re.DOTALL)


@dataclass(frozen=True)
class Header:
    """Describes a file's header or, where it has none, its first row."""

    names: list[str]  # without the empty ones at the end
    delimiter: str
    padded: bool  # a space follows each separator, and is no part of the cell
    first_line: int
    last_line: int
    has_title: bool  # some text stands above it
    row_like: frozenset[int] = frozenset()  # the cells that look like values, and not like names
    is_unlike_rest: bool = False  # none does, though some of the next row's do


def find_header(file: TextFile, finder: ColumnFinder, given: str | None, usual: str) -> Header:
    """Returns the first row that names the needed columns, or else the row most like a header."""
    lines, delimiters = _start(file, given, usual + DELIMITERS.replace(usual, ""))
    ranked = []
    for delimiter in delimiters:
        candidates = list(_candidates(lines, delimiter))
        widths = Counter(len(header.names) for header in candidates)
        for header in candidates:
            missing, width = finder.count_missing(header.names), len(header.names)
            likeness = widths[width] if missing and width > 1 else 0
            ranked.append(((missing, -likeness, header.first_line), header))
    if not ranked:
        raise file.origin.error("the file is empty.")
    best = min(ranked, key=lambda pair: pair[0])[1]
    below = [row.names for row in _candidates(lines, best.delimiter) if row.first_line > best.first_line]
    return replace(best, row_like=_row_like(best.names, below))


def find_first_row(file: TextFile, given: str | None, likely: str) -> Header:
    """Returns the first row of a file with no header, split as the lines under it suggest."""
    lines, delimiters = _start(file, given, likely)

    def agreement(rows: list[Header]) -> float:
        return sum(len(row.names) > 1 for row in rows) / len(rows) if rows else 0

    splits = [list(_candidates(lines, delimiter)) for delimiter in delimiters]
    rows = next((rows for rows in splits if agreement(rows) >= MIN_AGREEMENT), splits[0])
    if not rows:
        raise file.origin.error("the file is empty.")
    first, below = rows[0], [row.names for row in rows[1:]]
    # The first row's last cells may be empty.
    width = max(len(first.names), Counter(len(row.names) for row in rows).most_common(1)[0][0])
    return replace(
        first,
        names=first.names + [""] * (width - len(first.names)),
        padded=all(row.padded for row in rows),
        last_line=first.first_line - 1,
        is_unlike_rest=width > 1
        and bool(below and _row_like(below[0], below[1:]))
        and not _row_like(first.names, below),
    )


def _start(file: TextFile, given: str | None, likely: str) -> tuple[list[str], str]:
    """Returns the file's first lines, and the separators to try."""
    lines = list(islice(file.lines(), MAX_HEADER_LINE))
    declared = SEPARATOR_LINE.match(lines[0]) if lines else None
    if declared:
        lines[0] = "\n"
    return lines, given or (declared[1] if declared else likely)


def _row_like(cells: list[str], below: list[list[str]]) -> frozenset[int]:
    """Finds each cell that is a number, a sentence or a value that its column has again."""
    if cells == [str(number) for number in range(len(cells))] and len(cells) > 1:
        return frozenset()  # These are the names that pandas gives.
    seen = {(index, cell.strip()) for row in below for index, cell in enumerate(row)}
    return frozenset(
        index
        for index, cell in enumerate(map(str.strip, cells))
        if cell and ((index, cell) in seen or NUMBER.fullmatch(cell) or SENTENCE.match(cell))
    )


def without_empty_end(cells: list[str]) -> list[str]:
    width = len(cells)
    while width and not cells[width - 1].strip():
        width -= 1
    return cells[:width]


def _candidates(lines: list[str], delimiter: str) -> Iterator[Header]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    first_line, has_title = 1, False
    for cells in reader:
        if names := without_empty_end(cells):
            line = lines[first_line - 1].rstrip()
            padded = len(names) > 1 and line.count(f"{delimiter} ") >= len(names) - 1
            yield Header(names, delimiter, padded, first_line, reader.line_num, has_title)
            has_title = True
        first_line = reader.line_num + 1


def checked_delimiter(text: str, key: str = "data.delimiter") -> str:
    """Returns the character that a value of `data.delimiter` stands for."""
    if text.lower() in ("tab", r"\t"):
        return "\t"
    if len(text) != 1 or text in '"\r\n ':
        expected = "tab, or one character other than a quote, space or line end"
        raise SettingError(key, f"got {text!r}, but {key} must be {expected}")
    return text
