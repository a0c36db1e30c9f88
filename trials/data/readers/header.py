"""Finds a delimited file's header and separator, under whatever stands above the table."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from trials.data.columns import ColumnFinder
from trials.data.readers.text_file import TextFile
from trials.errors import SettingError

MAX_HEADER_LINE = 50
DELIMITERS = ",;\t|"
SEPARATOR_LINE = re.compile(r'"?sep=(.)"?[,;\t ]*$', re.IGNORECASE)


@dataclass(frozen=True)
class Header:
    names: list[str]  # without the empty ones at the end
    delimiter: str
    padded: bool  # a space follows each separator, and is no part of the cell
    first_line: int
    last_line: int
    has_title: bool  # some text stands above it


def find_header(file: TextFile, finder: ColumnFinder, given: str | None, usual: str) -> Header:
    """Returns the first row that names the needed columns, or else the row most like a header."""
    lines = list(islice(file.lines(), MAX_HEADER_LINE))
    declared = SEPARATOR_LINE.match(lines[0]) if lines else None
    if declared:
        lines[0] = "\n"
    likely = declared[1] if declared else usual + DELIMITERS.replace(usual, "")
    ranked = []
    key = f"{file.origin.option_prefix}delimiter"
    for delimiter in likely if given is None else checked_delimiter(given, key):
        candidates = list(_candidates(lines, delimiter))
        widths = Counter(len(header.names) for header in candidates)
        for header in candidates:
            missing, width = finder.count_missing(header.names), len(header.names)
            likeness = widths[width] if missing and width > 1 else 0
            ranked.append(((missing, -likeness, header.first_line), header))
    if not ranked:
        raise file.origin.error("the file is empty.")
    return min(ranked, key=lambda pair: pair[0])[1]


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
