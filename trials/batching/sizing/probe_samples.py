"""Picks the rows that probes and checks run on."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from typing import Any

import numpy
from torch.utils.data import IterableDataset

from trials.batching.exactness.check import SAMPLE_ROWS
from trials.batching.microbatch.batch import Batch
from trials.batching.microbatch.collated import natural
from trials.batching.microbatch.examples import size_of
from trials.batching.state_snapshot import Contents

TYPICAL_PERCENTILE = 0.99
# Rows may be costly to fetch, as images are. Few are read unless their sizes differ.
MIN_ROWS_FETCHED = 256
MAX_ROWS_FETCHED = 10_000
_LABEL_NAMES = ("labels", "label")
MAX_UNNAMED_CLASSES = 1000


@dataclass(frozen=True)
class Samples:
    batch_size: int
    longest: Batch  # This repeats the longest row.
    typical: Batch  # These rows are at the 99th percentile of length, and just under it.
    median: Batch
    mixed: Batch  # These rows have different labels and lengths.


@dataclass(frozen=True)
class _Survey:
    rows: Sequence[int]
    sizes: Any  # These rank the rows by length, in no particular unit.
    labels: Sequence[Any]  # These are equal for rows of one class.


def choose_samples(loader: Any, first: Batch) -> Samples:
    """Picks the samples from the whole dataset, or from the first batch if the data is a stream."""
    dataset: Any = getattr(loader, "dataset", None)
    batch_size = getattr(getattr(loader, "batch_sampler", None), "batch_size", None) or first.rows
    if first.items and hasattr(dataset, "__len__") and not isinstance(dataset, IterableDataset):
        # A batch sampler may keep apart the examples that the collator cannot mix.
        with _undisturbed(dataset), suppress(Exception):
            return _choose(
                _survey(dataset), lambda rows: first.of_items([dataset[row] for row in rows]), batch_size
            )
    first = natural(first)
    sizes = [sum(lengths) for lengths in first.lengths(trim=True)]
    named = first.inputs if isinstance(first.inputs, Mapping) and first.method == "slice" else {}
    columns = {
        name: list(map(_class_of, column))
        for name, column in named.items()
        if getattr(column, "shape", None) in ((first.rows,), (first.rows, 1))
    }
    survey = _Survey(range(first.rows), sizes, _classes(columns, first.rows))
    return _choose(survey, partial(first.subset, trim=False), first.rows)


@contextmanager
def _undisturbed(dataset: Any) -> Iterator[None]:
    """Rewinds the generators and counters of a dataset, of the one that it wraps, and of its transform."""
    parts = [dataset, *(getattr(dataset, name, None) for name in ("dataset", "transform"))]
    if isinstance(table_format := getattr(dataset, "format", None), dict):
        parts += table_format.get("format_kwargs", {}).values()
    before = Contents(parts, through_functions=True)
    try:
        yield
    finally:
        before.restore()


def _choose(survey: _Survey, fetch: Callable[[list[int]], Batch], batch_size: int) -> Samples:
    order = numpy.argsort(survey.sizes, kind="stable").tolist()
    typical = order[: int(numpy.ceil(len(order) * TYPICAL_PERCENTILE))]
    spread = [order[len(order) * step // (SAMPLE_ROWS + 2)] for step in range(1, SAMPLE_ROWS)]
    # Class weights differ most between the rarest and the commonest labels.
    shortest_with = {survey.labels[at]: at for at in reversed(order)}
    by_rarity = [label for label, _ in reversed(Counter(survey.labels).most_common())]
    others = [shortest_with[label] for label in by_rarity if label != survey.labels[order[0]]]
    mixed = list(dict.fromkeys([order[0], *others[:3], *others[-1:], *reversed(spread)]))
    samples = (
        _with_padding(order[-1:] * SAMPLE_ROWS, order, survey),
        _with_padding(typical[::-1][:SAMPLE_ROWS], order, survey),
        _with_padding(order[len(order) // 2 :: -1][:SAMPLE_ROWS], order, survey),
        mixed[: min(SAMPLE_ROWS, batch_size)],
    )
    return Samples(batch_size, *(fetch([survey.rows[at] for at in positions]) for positions in samples))


def _with_padding(longest_first: list[int], order: list[int], survey: _Survey) -> list[int]:
    """Makes the second row a shorter one. Models drop a mask that hides nothing, and then use less memory."""
    first = longest_first[0]
    shorter = next((at for at in reversed(order) if survey.sizes[at] < survey.sizes[first]), first)
    return [first, shorter, *longest_first[2:]]


def _survey(dataset: Any) -> _Survey:
    if hasattr(dataset, "features") and getattr(dataset, "format", {}).get("type", "custom") != "custom":
        survey = _survey_arrow(dataset)
        if survey is not None:
            return survey
    if isinstance(dataset, list | tuple):
        return _survey_items(dataset, len(dataset))
    first = _survey_items(dataset, MIN_ROWS_FETCHED)
    return first if len(set(first.sizes)) == 1 else _survey_items(dataset, MAX_ROWS_FETCHED)


def _survey_items(dataset: Any, most: int) -> _Survey:
    rows = numpy.linspace(0, len(dataset) - 1, min(most, len(dataset))).round().astype(int).tolist()
    sizes = []
    columns: dict[Any, list[Any]] = defaultdict(lambda: [None] * len(rows))
    for at, row in enumerate(rows):
        item = dataset[row]
        sizes.append(size_of(item))
        fields: Any = enumerate(item) if isinstance(item, tuple) else getattr(item, "items", tuple)()
        for name, value in fields:
            columns[name][at] = _class_of(value)
    return _Survey(rows, sizes, _classes(columns, len(rows)))


def _survey_arrow(dataset: Any) -> _Survey | None:
    """Surveys every row of a `datasets` table from its list offsets. Returns None if it has no lists."""
    sizes = []
    labels: dict[str, list[Any]] = defaultdict(list)
    for table in dataset.with_format("arrow").iter(MAX_ROWS_FETCHED):
        columns = {name: table[name].combine_chunks() for name in table.column_names}
        lists = {name: column for name, column in columns.items() if hasattr(column, "value_lengths")}
        if not lists:
            return None
        sizes.append(sum(_list_sizes(name, column) for name, column in lists.items()))
        for name, column in columns.items():
            is_number = str(column.type).startswith(("int", "uint", "float", "double", "bool"))
            if is_number or (name in _LABEL_NAMES and name not in lists):
                labels[name] += map(_class_of, column.to_pylist())
    return _Survey(range(len(dataset)), numpy.concatenate(sizes), _classes(labels, len(dataset)))


def _classes(columns: Mapping[Any, list[Any]], rows: int) -> Sequence[Any]:
    """Returns each row's class. If no field has a usual label name, any with few values may be the label."""
    if named := [columns[name] for name in _LABEL_NAMES if name in columns]:
        return named[0]
    few = [each for each in columns.values() if len(set(each)) <= min(MAX_UNNAMED_CLASSES, rows / 2)]
    return list(zip(*few, strict=True)) or [None] * rows


def _list_sizes(name: str, column: Any) -> Any:
    lengths = column.value_lengths().fill_null(0).to_numpy()
    if not name.endswith("attention_mask") or hasattr(column.flatten(), "value_lengths"):
        return lengths
    # Rows that are padded already differ only in their masks.
    running = numpy.concatenate([[0], column.flatten().to_numpy(zero_copy_only=False).cumsum()])
    return numpy.diff(running[lengths.cumsum()], prepend=0)


def _class_of(label: Any) -> Any:
    if getattr(label, "shape", None) in ((), (1,)):
        label = label.item()
    is_whole = isinstance(label, float) and label.is_integer()
    return label if is_whole or isinstance(label, Integral | str) else None
