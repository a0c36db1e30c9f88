"""Splits a CoNLL file into sentences and fields, whichever separator, header and comments it has."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice

from trials.data.columns import ColumnFinder, folded
from trials.data.readers.header import (
    MAX_HEADER_LINE,
    SEPARATOR_LINE,
    without_empty_end,
)

DELIMITERS = "\t,; "
CONLL_U_WIDTH = 10
DOCUMENT_START = "-DOCSTART-"
ENTITY_TAG = re.compile(r"O|[BIESLU]-\S+")
WORD_NUMBER = re.compile(r"[0-9]+([-.][0-9]+)?")
SENTENCE_COLUMN = re.compile(r"sent(ence)?:?_?(#|id|idx|index|no|num|number)")

Line = tuple[int, list[str]]  # It holds the line's number and its fields, which a break lacks.


@dataclass(frozen=True)
class Layout:
    delimiter: str  # A space stands for any run of spaces and tabs.
    quoted: bool
    width: int = 0
    names: list[str] | None = None  # These are the header's, if there is one.
    header_line: int = 0
    has_title: bool = False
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


def likely_layouts(lines: list[str], finder: ColumnFinder, delimiter: str | None) -> list[Layout]:
    """Returns the ways to read a file that starts with these lines, with the likeliest first."""
    layouts = [Layout(each, _is_quoted(lines, each)) for each in delimiter or DELIMITERS]
    headed = [found for layout in layouts if finder.has_header and (found := _headed(layout, lines, finder))]
    # Any separator that a file lacks gives one column.
    return sorted(headed or [_measured(each, lines) for each in layouts], key=lambda each: each.width == 1)


def _is_quoted(sample: list[str], delimiter: str) -> bool:
    """Says whether a CSV writer made the file. With tabs, a quote is as a rule just a word."""
    return delimiter != "\t" or any(re.search(r'(^|\t)"""|\t"[^"\t]+"$', line) for line in sample)


def _headed(layout: Layout, sample: list[str], finder: ColumnFinder) -> Layout | None:
    """Looks for a header that stands above every word."""
    has_title = False
    for number, line in enumerate(sample[:MAX_HEADER_LINE], 1):
        names = layout.fields(line.removeprefix("#"))
        # A column that is given by number must not be found in a word's line that holds that number.
        words = [name for name in names if not name.isdigit()]
        if names and not finder.count_missing(words if any(words) else names):
            indices = (at for at, name in enumerate(names) if SENTENCE_COLUMN.fullmatch(folded(name)))
            layout = _measured(replace(layout, header_line=number), sample)
            return replace(
                layout, width=len(names), names=names, has_title=has_title, sentence_index=next(indices, None)
            )
        if names[1:] and ENTITY_TAG.fullmatch(names[-1]):
            break
        has_title |= bool(names) and line[0] != "#" and not SEPARATOR_LINE.match(line)
    return None


def _measured(layout: Layout, sample: list[str]) -> Layout:
    lines = (layout.fields(line) for line in sample[layout.header_line :] if not line.startswith("#"))
    rows = [fields for fields in lines if fields and DOCUMENT_START not in fields]
    width = max(widths := Counter(map(len, rows)), key=lambda each: (widths[each], each), default=0)
    firsts = [fields[0] for fields in rows if len(fields) == width]
    is_numbered = width > 2 and all(map(WORD_NUMBER.fullmatch, firsts))
    return replace(
        layout, width=width, last_fields=frozenset(row[-1] for row in rows), is_numbered=is_numbered
    )
