"""Reads CoNLL files, which have one word a line and an empty line after each sentence."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice

from trials.data.columns import ColumnFinder, folded, positions
from trials.data.errors import excerpt
from trials.data.readers.conll_layout import ENTITY_TAG, Layout, Line, likely_layouts
from trials.data.readers.header import (
    MIN_AGREEMENT,
    TITLE_SKIPPED,
)
from trials.data.readers.text_file import TextFile
from trials.data.table import PlacedRow, Table

SAMPLE_LINES = 2000
MAX_LONE_SENTENCE = 100  # More words than this, with no break among them, are not one sentence.
CONLL_U_TAGS = 3
WORD_COLUMNS = {"word", "words", "token", "tokens", "text", "form"}
SEVERAL_ITEMS = re.compile(r"\S\s+\S|^\[.*\]$")


@dataclass(frozen=True)
class _Sample:
    """Holds a file's first lines as one layout reads them."""

    layout: Layout
    has_tags: bool
    sentences: list[list[Line]]

    @cached_property
    def lines(self) -> list[Line]:
        return [line for sentence in self.sentences for line in sentence]

    @cached_property
    def rows(self) -> list[list[str]]:
        return [fields for _, fields in self.lines if len(fields) == self.layout.width]

    @cached_property
    def entity_columns(self) -> list[int]:
        indices = range(self.layout.width)
        return [at for at in indices if self._are_most(ENTITY_TAG.fullmatch(row[at]) for row in self.rows)]

    def is_table(self) -> bool:
        return self.layout.width > self.has_tags and len(self.rows) > 1 and self._are_most(self.rows)

    def has_one_item(self, index: int) -> bool:
        """Says whether a column holds a word or tag on each line, and not a sentence's."""
        singles = [not SEVERAL_ITEMS.search(row[index]) for row in self.rows]
        return self._are_most(singles) if self.sentences[1:] else all(singles)

    def is_telling(self) -> bool:
        """Says whether the content rules out a table of some other kind."""
        layout, has_breaks = self.layout, len(self.sentences) > 1
        if self.has_tags:
            return has_breaks or bool(layout.names or self.entity_columns)
        return has_breaks and bool(
            layout.names or self.entity_columns or layout.is_numbered or layout.width == 1
        )

    def usual_columns(self) -> dict[str, str]:
        """Takes the first column for the words and the last for the tags, unless the content differs."""
        layout = self.layout
        tags = CONLL_U_TAGS if layout.is_conll_u else layout.width - 1
        if self.entity_columns:
            # CoNLL-2003 has chunks before entities, and GermEval outer entities before nested ones.
            tags = self.entity_columns[0 if layout.is_numbered else -1]
        words = next((at for at in range(layout.is_numbered, layout.width) if at != tags), 0)
        return {"tokens": str(words + 1)} | ({"tags": str(tags + 1)} if self.has_tags else {})

    def starts_with_names(self, index: int) -> bool:
        """Says whether the first line is a header, though not the one that the config asks for."""
        first, below = self.lines[0][1], {row[index] for row in self.rows[1:]}
        if len(first) <= index or first[index] in below or ENTITY_TAG.fullmatch(first[index]):
            return False
        return all(map(ENTITY_TAG.fullmatch, below)) or bool(WORD_COLUMNS & set(map(folded, first)))

    def has_other_tags(self) -> bool:
        filled = sum(set(column) != {"_"} for column in zip(*self.rows, strict=True))
        return filled - self.layout.is_numbered > 2

    def _are_most(self, found: Iterable[object]) -> bool:
        return sum(map(bool, found)) >= MIN_AGREEMENT * len(self.lines)


def read_conll(file: TextFile, finder: ColumnFinder, delimiter: str | None, is_named: bool) -> Table | None:
    """Returns the file's sentences, or None if it has not one word a line. `is_named` says it should have."""
    lines = list(islice(file.lines(), SAMPLE_LINES))
    for layout in likely_layouts(lines, finder, delimiter):
        sample = _Sample(layout, "tags" in finder.roles, list(layout.sentences(lines)))
        if not sample.is_table():
            continue
        names = layout.names
        columns = (
            finder.find(names, file.origin.line(layout.header_line)) if names else sample.usual_columns()
        )
        index = (names or positions(layout.width)).index(columns["tags" if sample.has_tags else "tokens"])
        if sample.has_one_item(index) and (is_named or sample.is_telling()):
            return _table(file, finder, sample, columns, index)
        if not is_named and layout.width > 1:
            break
    return None


def _table(
    file: TextFile, finder: ColumnFinder, sample: _Sample, columns: dict[str, str], index: int
) -> Table:
    origin, layout, warnings = file.origin, sample.layout, list(file.warnings)
    if len(sample.sentences) == 1 and len(sample.lines) > MAX_LONE_SENTENCE:
        fix = "Put an empty line after each sentence, or add a column named sentence_id."
        raise origin.error(f"it has one word a line, but nothing tells the sentences apart. {fix}")
    if layout.has_title:
        warnings.append(f"{origin.line(layout.header_line)}: {TITLE_SKIPPED}")
    if not layout.names:
        number, first = sample.lines[0]
        place = origin.line(number)
        if finder.has_header and sample.starts_with_names(index):
            finder.find(first, place)  # This raises, with the column that the header lacks.
        columns = finder.by_position(sample.rows[0], place, columns)
        if sample.has_tags and not finder.mapped.get("tags", "").isdigit() and sample.has_other_tags():
            warnings.append(
                f"{place}: of {layout.width} columns, the words are read from column {columns['tokens']} and "
                f"the tags from column {columns['tags']}, which starts with "
                f"{excerpt([row[index] for row in sample.rows[:4]])}. "
                "Set data.columns.tags to the number of the one that you mean."
            )
    indices = [(layout.names or positions(layout.width)).index(column) for column in columns.values()]
    rows = partial(_rows, file, layout, indices)
    return Table(origin, columns, rows, has_header=bool(layout.names), warnings=warnings)


def _rows(file: TextFile, layout: Layout, indices: list[int]) -> Iterator[PlacedRow]:
    origin, names = file.origin, layout.names
    # Under a header, the last columns may be empty.
    fewest = max(indices) + 1 if names and layout.delimiter != " " else layout.width
    for sentence in layout.sentences(file.lines()):
        words = []
        for number, fields in sentence:
            if fields == names:
                raise origin.error("this line repeats the header. Delete it.", origin.line(number))
            if not fewest <= len(fields) <= layout.width:
                problem = f"a word's line has {layout.width} fields, and this one has {len(fields)}"
                raise origin.error(f"{problem}: {excerpt(fields)}. Correct it.", origin.line(number))
            # CoNLL-U numbers a contraction 1-2 and an elided word 8.1. Neither is a word of the text's own.
            if not layout.is_conll_u or fields[0].isdigit():
                words.append([fields[index] for index in indices])
        if words:
            yield origin.line(sentence[0][0]), [list(column) for column in zip(*words, strict=True)]
