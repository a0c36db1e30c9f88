"""Names the class labels that are likely something else: several labels in one cell, or the lack of one."""

import re
from collections.abc import Iterator

from trials.data.cells import ONE_LABEL
from trials.data.errors import excerpt
from trials.data.labels.label_set import Labels
from trials.data.labels.unlabelled import likely_marks
from trials.data.table import Table

LIST = re.compile(
    r"""[\[({]\s*['"].*['"][\s,]+['"].*['"]\s*[\]})]  # as Python, NumPy and JSON print texts
    | \[[^\d\W].*,.*\]                               # [a, b]
    | \[\s*[\d.]+([\s,]+[\d.]+)+\s*\]                 # [0, 1, 0]""",
    re.DOTALL | re.VERBOSE,
)
# These are a set or an SQL array, a tuple of one, and a row of switches. Each may also be one class.
MAYBE_LIST = re.compile(r"\{.*,.*\}|\([^,]+,\)|[01]( [01]){2,}", re.DOTALL)
HALF_OPEN_INTERVAL = re.compile(r"\(.*\d,.*\]|\[.*\d,.*\)")
SEPARATORS = "|,;"
MIN_DOUBTFUL_CLASSES = 4
# These also join the words of one class's name.
WEAK_SEPARATORS = " /+&"
AS_CLASSES = "If each is one class, list the classes in data.labels."


def check_classes(labels: Labels, table: Table, column: str) -> Iterator[str]:
    """Refuses cells that hold several labels, and yields warnings for those that may, or may hold none."""
    places, count = labels.first_places, labels.counts.total()
    if not table.has_header and len(places) > max(MIN_DOUBTFUL_CLASSES, count / 2):
        yield (
            f"{table.origin.name}: column {column} gives {len(places):,} classes for {count:,} rows, such as "
            f"{excerpt(next(iter(places)))}. Check data.columns.label, which counts from 1."
        )
    several = [label for label in places if LIST.fullmatch(label) or _joins_others(label, SEPARATORS, labels)]
    # The outermost of a set of bins may be closed, as [0,10] is.
    if several and not any(map(HALF_OPEN_INTERVAL.fullmatch, places)):
        rows = sum(labels.counts[label] for label in several)
        problem = f"column {column!r} has several labels in {rows:,} rows, first here: {excerpt(several[0])}."
        raise table.origin.error(f"{problem} {ONE_LABEL} {AS_CLASSES}", places[several[0]])
    if doubtful := _recombined(labels) or [
        each for each in places if MAYBE_LIST.fullmatch(each) or _joins_others(each, WEAK_SEPARATORS, labels)
    ]:
        yield (
            f"{places[doubtful[0]]}: {excerpt(doubtful[0])} looks like several labels, but is read as one "
            f"class. {ONE_LABEL} {AS_CLASSES}"
        )
    for mark in likely_marks(places):
        yield (
            f"{places[mark]}: the label {excerpt(mark)}, in {labels.counts[mark]:,} rows, often stands for "
            "no label, but is read as a class. List the true classes in data.labels: "
            "if it is not among them, its rows are left out."
        )


def check_class_lists(labels: Labels, table: Table, column: str) -> Iterator[str]:
    """Refuses a column with two separators, and yields warnings for classes that may be several, or none."""
    places, fix = labels.first_places, f"Put | between all classes. {AS_CLASSES}"
    if joined := [label for label in places if _joins_others(label, SEPARATORS, labels)]:
        problem = f"column {column!r} has {excerpt(joined[0])}, with another separator than its other rows."
        raise table.origin.error(f"{problem} {fix}", places[joined[0]])
    if doubtful := [label for label in places if _joins_others(label, WEAK_SEPARATORS, labels)]:
        problem = f"{excerpt(doubtful[0])} looks like several classes, but is read as one."
        yield f"{places[doubtful[0]]}: {problem} {fix}"
    for mark in likely_marks(places):
        yield (
            f"{places[mark]}: the label {excerpt(mark)}, in {labels.counts[mark]:,} rows, often stands for "
            "no label, but is read as a class. Leave the cell empty where a row has no class."
        )


def _parts(label: str, separator: str) -> list[str]:
    return [part.strip() for part in label.split(separator)]


def _joins_others(label: str, separators: str, labels: Labels) -> bool:
    """Says whether a label is made of others that also occur alone. 1,5 beside 1 and 5 may be a rating."""
    if re.fullmatch(r"[0-9]+,[05]", label):
        return False
    splits = (set(_parts(label, separator)) for separator in separators if separator in label)
    return any(len(parts) > 1 and parts <= labels.first_places.keys() for parts in splits)


def _recombined(labels: Labels) -> list[str]:
    """Returns the labels with a part that stands elsewhere in another, which a hierarchy's parts never do."""
    for separator in SEPARATORS:
        splits = {label: _parts(label, separator) for label in labels.first_places}
        starts = {parts[0] for parts in splits.values()}
        if found := [label for label, parts in splits.items() if starts & set(parts[1:]) - {parts[0]}]:
            return found
    return []
