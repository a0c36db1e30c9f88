"""Reads CSV and TSV."""

import csv
from collections.abc import Iterator
from functools import partial
from itertools import islice

from trials.data.columns import ColumnFinder, folded, is_answer, positions
from trials.data.errors import excerpt
from trials.data.readers.header import (
    DELIMITERS,
    TITLE_SKIPPED,
    Header,
    find_first_row,
    find_header,
    without_empty_end,
)
from trials.data.readers.text_file import TextFile
from trials.data.table import Origin, PlacedRow, Table
from trials.errors import SettingError

# This is far past any text, but it keeps an unclosed quote from pulling a huge file into memory.
MAX_CELL_LENGTH = 50_000_000
QUOTING_RULE = 'Put a text that holds a separator, quote or line break in quotes, and write its quotes as "".'


def read_delimited(file: TextFile, finder: ColumnFinder, delimiter: str | None, usual: str | None) -> Table:
    """Reads a file. `usual` is the separator that its extension stands for, if any."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_LENGTH))
    origin, warnings = file.origin, list(file.warnings)
    if finder.has_header:
        header = find_header(file, finder, delimiter, usual or ",")
        names, columns = header.names, _named_columns(origin, header, finder, warnings)
    else:
        # A plain text file with one role has a text on each line, commas and all.
        likely = "\t" if not usual and len(finder.needed) == 1 else (usual or "\t") + DELIMITERS
        header = find_first_row(file, delimiter, likely)
        names, columns = positions(len(header.names)), _numbered_columns(origin, header, finder, warnings)
    is_plain_text = not finder.has_header and not usual and len(names) == 1
    if stray_quote := _stray_quote_line(file, header):
        warnings.append(
            f"{origin.line(stray_quote)}: the quotes here do not enclose a field, "
            "so every quote in the file is read as part of the text."
        )
    indices = [names.index(name) for name in columns.values()]
    rows = partial(_rows, file, header, indices, quoted=not stray_quote and not is_plain_text)
    return Table(
        origin, columns, rows, delimiter=header.delimiter, has_header=finder.has_header, warnings=warnings
    )


def _named_columns(
    origin: Origin, header: Header, finder: ColumnFinder, warnings: list[str]
) -> dict[str, str]:
    place = origin.line(header.first_line)
    fix = f"If it has none, add one, or {finder.no_header} and give the columns by number, from 1."
    try:
        columns = finder.find(header.names, place)
    except SettingError as error:
        is_by_number = any(name.isdigit() for name in finder.mapped.values())
        if finder.count_missing(header.names) < len(finder.needed) and not is_by_number:
            raise
        if not header.row_like:
            raise SettingError(
                error.key, f"{error.problem} This line was taken for the file's header. {fix}"
            ) from None
        # Naming the columns after these cells would lose the row.
        problem = f"the file seems to have no header, as this line looks like a row. {fix}"
        raise SettingError(
            error.key, f"{place}: {problem} Otherwise: {finder.how_to_name(finder.needed[0])}"
        ) from None
    odd = [role for role, name in columns.items() if header.names.index(name) in header.row_like]
    is_mapped = all(folded(name) != role for role, name in columns.items())
    if is_mapped and (len(odd) == len(columns) or any(is_answer(finder.roles[role]) for role in odd)):
        warnings.append(f"{place}: this line is taken for the file's header, but looks like a row. {fix}")
    if header.has_title:
        warnings.append(f"{place}: {TITLE_SKIPPED}")
    return columns


def _numbered_columns(
    origin: Origin, first: Header, finder: ColumnFinder, warnings: list[str]
) -> dict[str, str]:
    place = origin.line(first.first_line)
    fix = f"If it is one, do not {finder.no_header}."
    if {folded(cell) for cell in first.names} >= set(finder.needed):
        raise origin.error(f"this line looks like a header. {fix}", place)
    if first.is_unlike_rest:
        warnings.append(f"{place}: {excerpt(first.names)} is read as a row, but looks like a header. {fix}")
    is_plain = len(first.names) == len(finder.needed) == 1
    return finder.by_position(first.names, place, {finder.needed[0]: "1"} if is_plain else {})


def _rows(file: TextFile, header: Header, indices: list[int], quoted: bool) -> Iterator[PlacedRow]:
    origin, width = file.origin, len(header.names)
    reader = csv.reader(
        islice(file.lines(), header.last_line, None),
        delimiter=header.delimiter,
        skipinitialspace=header.padded,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        strict=True,
    )

    has_header = header.last_line >= header.first_line

    def wrong_width(count: int, place: str) -> Exception:
        first = "the header has" if has_header else "the first rows have"
        return origin.error(f"{first} {width} fields and this row has {count}. {QUOTING_RULE}", place)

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
            if has_header and _repeats(header, cells):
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
