"""Reads CoNLL files, which have one word a line and an empty line after each sentence."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

from trials.data.columns import ColumnFinder, folded, positions
from trials.data.errors import excerpt
from trials.data.readers.header import (
    DELIMITERS,
    MAX_HEADER_LINE,
    MIN_AGREEMENT,
    SEPARATOR_LINE,
    without_empty_end,
)
from trials.data.readers.text_file import TextFile
from trials.data.table import PlacedRow, Table

SAMPLE_LINES = 2000
MAX_LONE_SENTENCE = 100  # More words than this, with no break among them, are not one sentence.
CONLL_U_WIDTH, CONLL_U_TAGS = 10, 3
DOCUMENT_START = "-DOCSTART-"
ENTITY_TAG = re.compile(r"O|[BIESLU]-\S+")
WORD_NUMBER = re.compile(r"[0-9]+([-.][0-9]+)?")
SENTENCE_COLUMN = re.compile(r"sent(ence)?:?_?(#|id|idx|index|no|num|number)")
WORD_COLUMNS = {"word", "words", "token", "tokens", "text", "form"}
SEVERAL_ITEMS = re.compile(r"\S\s+\S|^\[.*\]$")

Line = tuple[int, list[str]]  # It holds the line's number and its fields, which a break lacks.


@dataclass(frozen=True)
class _Layout:
    delimiter: str  # A space stands for any run of spaces and tabs.
    quoted: bool
    width: int = 0
    header_line: int = 0
    last_fields: frozenset[str] = frozenset()
    is_numbered: bool = False  # Each word starts with its number in the sentence.
    sentence_index: int | None = None  # This column tells sentences apart, in place of empty lines.

    @property
    def is_conll_u(self) -> bool:
        return self.is_numbered and self.width == CONLL_U_WIDTH

    def fields(self, line: str) -> list[str]:
        if self.delimiter == " ":
            return re.findall(r"[^ \t\n]+", line) if line.strip() else []
        cells = line.split(self.delimiter)
        if self.quoted and '"' in line:
            cells = next(csv.reader([line.rstrip("\n")], delimiter=self.delimiter, skipinitialspace=True))
        return without_empty_end([cell.strip() for cell in cells])

    def is_comment(self, fields: list[str]) -> bool:
        """Tells a comment before a sentence from a first word such as # or #hashtag."""
        if not fields[0].startswith("#"):
            return False
        if self.is_numbered or len(fields) != self.width or " " in fields[0]:
            return True
        is_tagged = fields[-1] in self.last_fields or fields[-1] == "#" or ENTITY_TAG.fullmatch(fields[-1])
        return self.delimiter == " " and self.width > 1 and fields[0] == "#" and not is_tagged

    def sentences(self, lines: Iterable[str]) -> Iterator[list[Line]]:
        sentence: list[Line] = []
        name = ""
        for number, line in islice(enumerate(lines, 1), self.header_line, None):
            fields = self.fields(line.lstrip("\ufeff"))
            is_break = not fields or DOCUMENT_START in fields[:2] or bool(SEPARATOR_LINE.match(line))
            given = "" if self.sentence_index is None else "".join(fields[self.sentence_index :][:1])
            if sentence and (is_break or given not in ("", name)):
                yield sentence
                sentence = []
            name = given or name
            if not is_break and (sentence or not self.is_comment(fields)):
                sentence.append((number, fields))
        if sentence:
            yield sentence


def read_conll(file: TextFile, finder: ColumnFinder, delimiter: str | None, is_named: bool) -> Table | None:
    """Returns the file's sentences, or None if it has not one word a line. `is_named` says it should have."""
    sample = list(islice(file.lines(), SAMPLE_LINES))
    layouts = [_Layout(each, _is_quoted(sample, each)) for each in delimiter or f"\t {DELIMITERS}"]
    headed = [found for layout in layouts if finder.has_header and (found := _headed(layout, sample, finder))]
    bare = [] if headed else [(_measured(layout, sample), None) for layout in layouts]
    # Any separator that a file lacks gives one column.
    for layout, names in sorted([*headed, *bare], key=lambda found: found[0].width == 1):
        if table := _table(file, finder, layout, names, sample, is_named):
            return table
    return None


def _is_quoted(sample: list[str], delimiter: str) -> bool:
    """Says whether a CSV writer made the file. With tabs, a quote is as a rule just a word."""
    return delimiter != "\t" or any(re.search(r'(^|\t)"""|\t"[^"\t]+"$', line) for line in sample)


def _headed(layout: _Layout, sample: list[str], finder: ColumnFinder) -> tuple[_Layout, list[str]] | None:
    """Looks for a header that stands above every word."""
    above: list[list[str]] = []
    for number, line in enumerate(sample[:MAX_HEADER_LINE], 1):
        names = layout.fields(line.removeprefix("#"))
        if names and not finder.count_missing(names):
            if any(len(each) == len(names) > 1 and ENTITY_TAG.fullmatch(each[-1]) for each in above):
                return None
            index = next(
                (at for at, name in enumerate(names) if SENTENCE_COLUMN.fullmatch(folded(name))), None
            )
            layout = replace(layout, header_line=number, sentence_index=index)
            return replace(_measured(layout, sample), width=len(names)), names
        above.append(names)
    return None


def _measured(layout: _Layout, sample: list[str]) -> _Layout:
    lines = (layout.fields(line) for line in sample[layout.header_line :] if not line.startswith("#"))
    rows = [fields for fields in lines if fields and DOCUMENT_START not in fields]
    width = max(widths := Counter(map(len, rows)), key=lambda each: (widths[each], each), default=0)
    firsts = [fields[0] for fields in rows if len(fields) == width]
    is_numbered = width > 2 and all(map(WORD_NUMBER.fullmatch, firsts))
    return replace(
        layout, width=width, last_fields=frozenset(row[-1] for row in rows), is_numbered=is_numbered
    )


def _table(
    file: TextFile,
    finder: ColumnFinder,
    layout: _Layout,
    names: list[str] | None,
    sample: list[str],
    is_named: bool,
) -> Table | None:
    origin, warnings = file.origin, list(file.warnings)
    sentences = list(layout.sentences(sample))
    lines = [line for sentence in sentences for line in sentence]
    rows = [fields for _, fields in lines if len(fields) == layout.width]
    has_tags = "tags" in finder.roles
    if len(rows) < max(2, MIN_AGREEMENT * len(lines)) or layout.width < 1 + has_tags:
        return None
    if names:
        columns = finder.find(names, origin.line(layout.header_line))
        above = (line for line in sample[: layout.header_line - 1] if not SEPARATOR_LINE.match(line))
        if any(line.strip() and line[0] != "#" for line in above):
            warnings.append(
                f"{origin.line(layout.header_line)}: this is the header; the lines above it are not read."
            )
    else:
        columns = _usual_columns(rows, layout, has_tags)
    header = names or positions(layout.width)
    telling = header.index(columns["tags" if has_tags else "tokens"])
    if sum(not SEVERAL_ITEMS.search(row[telling]) for row in rows) < MIN_AGREEMENT * len(lines):
        return None
    if len(sentences) < 2 and not is_named:
        # Only tags in the entity scheme, or a header, show that a lone run of lines is words.
        if not has_tags or not (names or all(ENTITY_TAG.fullmatch(row[telling]) for row in rows)):
            return None
        if any(SEVERAL_ITEMS.search(row[telling]) for row in rows):
            return None
    if len(sentences) < 2 and len(lines) > MAX_LONE_SENTENCE:
        fix = "Put an empty line after each sentence, or add a column named sentence_id."
        raise origin.error(f"it has one word a line, but nothing tells the sentences apart. {fix}")
    if not names:
        place = origin.line(lines[0][0])
        if finder.has_header and _is_header(lines[0][1], rows[1:], telling):
            finder.find(lines[0][1], place)
        columns = finder.by_position(rows[0], place, columns)
        if has_tags and "tags" not in finder.mapped and _has_other_tags(rows, layout):
            warnings.append(
                f"{place}: of {layout.width} columns, the words are read from column {columns['tokens']} and "
                f"the tags from column {columns['tags']}, which starts with "
                f"{excerpt([row[int(columns['tags']) - 1] for row in rows[:4]])}. "
                "Set data.columns.tags to the number of the one that you mean."
            )
    indices = [header.index(column) for column in columns.values()]
    return Table(
        origin,
        columns,
        partial(_rows, file, layout, names, indices),
        has_header=bool(names),
        warnings=warnings,
    )


def _usual_columns(rows: list[list[str]], layout: _Layout, has_tags: bool) -> dict[str, str]:
    """Takes the first column for the words and the last for the tags, unless the content says otherwise."""
    indices = range(layout.is_numbered, layout.width)
    tagged = [at for at in indices if all(ENTITY_TAG.fullmatch(row[at]) for row in rows)]
    tags = CONLL_U_TAGS if layout.is_conll_u else indices[-1]
    if tagged:
        # CoNLL-2003 has its chunks before its entities, and GermEval its outer entities before the nested.
        tags = tagged[0 if layout.is_numbered else -1]
    words = next((at for at in indices if at != tags), indices[0]) if tagged or has_tags else indices[0]
    return {"tokens": str(words + 1)} | ({"tags": str(tags + 1)} if has_tags else {})


def _is_header(first: list[str], rest: list[list[str]], telling: int) -> bool:
    """Says whether the first line names its columns, though not as the config does."""
    if len(first) <= telling or first[telling] in (below := {row[telling] for row in rest}):
        return False
    is_odd = not ENTITY_TAG.fullmatch(first[telling])
    return is_odd and (all(map(ENTITY_TAG.fullmatch, below)) or bool(WORD_COLUMNS & set(map(folded, first))))


def _has_other_tags(rows: list[list[str]], layout: _Layout) -> bool:
    return sum(set(column) != {"_"} for column in zip(*rows, strict=True)) - layout.is_numbered > 2


def _rows(
    file: TextFile, layout: _Layout, names: list[str] | None, indices: list[int]
) -> Iterator[PlacedRow]:
    origin = file.origin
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
