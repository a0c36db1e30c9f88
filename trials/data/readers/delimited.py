"""Reads CSV and TSV."""

import csv
from collections.abc import Iterator
from functools import partial
from itertools import islice

from trials.data.columns import ColumnFinder, folded
from trials.data.readers.header import Header, find_header, without_empty_end
from trials.data.readers.text_file import TextFile
from trials.data.table import PlacedRow, Table

# This is far past any text, but it keeps an unclosed quote from pulling a huge file into memory.
MAX_CELL_LENGTH = 50_000_000
QUOTING_RULE = 'Put a text that holds a separator, quote or line break in quotes, and write its quotes as "".'


def read_delimited(file: TextFile, finder: ColumnFinder, delimiter: str | None, usual: str) -> Table:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_LENGTH))
    origin, warnings = file.origin, list(file.warnings)
    header = find_header(file, finder, delimiter, usual)
    place = origin.line(header.first_line)
    columns = finder.find(header.names, place)
    if header.has_title:
        warnings.append(f"{place}: this is the header; the lines above it are not read.")
    if stray_quote := _stray_quote_line(file, header):
        warnings.append(
            f"{origin.line(stray_quote)}: the quotes here do not enclose a field, "
            "so every quote in the file is read as part of the text."
        )
    indices = [header.names.index(name) for name in columns.values()]
    rows = partial(_rows, file, header, indices, quoted=not stray_quote)
    return Table(origin, columns, rows, delimiter=header.delimiter, warnings=warnings)


def _rows(file: TextFile, header: Header, indices: list[int], quoted: bool) -> Iterator[PlacedRow]:
    origin, width = file.origin, len(header.names)
    reader = csv.reader(
        islice(file.lines(), header.last_line, None),
        delimiter=header.delimiter,
        skipinitialspace=header.padded,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        strict=True,
    )

    def wrong_width(count: int, place: str) -> Exception:
        return origin.error(f"the header has {width} fields and this row has {count}. {QUOTING_RULE}", place)

    line = header.last_line + 1
    # Where the last column may be empty, one separator too many shifts a row's fields unseen.
    shifted, may_end_empty = None, False
    try:
        for cells in reader:
            place, line = origin.line(line), header.last_line + reader.line_num + 1
            filled = len(without_empty_end(cells))
            if not filled:
                continue
            if len(cells) < width or filled > width:
                raise wrong_width(len(cells), place)
            may_end_empty |= filled < width == len(cells)
            if filled == width < len(cells):
                shifted = shifted or (len(cells), place)
            if shifted and may_end_empty:
                raise wrong_width(*shifted)
            if _repeats(header, cells):
                raise origin.error("this row repeats the header. Delete it.", place)
            yield place, [cells[index] for index in indices]
    except csv.Error as error:
        problem = "a quote that opens in this row does not close at the end of its field"
        raise origin.error(f"{problem}. {QUOTING_RULE}", origin.line(line)) from error


def _repeats(header: Header, cells: list[str]) -> bool:
    """Says whether a row is the header again, as joining files leaves. With one column it may be a text."""
    names = header.names
    return (
        len(names) > 1
        and cells[len(names) - 1].strip() == names[-1].strip()
        and all(folded(cell) == folded(name) for cell, name in zip(cells, names, strict=False))
    )


def _stray_quote_line(file: TextFile, header: Header) -> int | None:
    """Returns the first line that shows a TSV file to be written with no quoting, as many corpora are.

    In such a file every line is a whole row. Read with quoting, a text that starts with a quote
    would swallow the rows after it.
    """
    if header.delimiter != "\t" or len(header.names) == 1:
        return None
    stray = None
    for number, line in islice(enumerate(file.lines(), 1), header.last_line, None):
        cells = line.split("\t")
        if line.strip() and not len(without_empty_end(cells)) <= len(header.names) <= len(cells):
            return None
        if not stray and '"' in line:
            try:
                next(csv.reader([line], delimiter="\t", strict=True))
            except csv.Error:
                stray = number
    return stray
