"""Picks the few rows of a data set that are likeliest to break a trial, and some ordinary ones."""

import itertools
import random
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import datasets
import numpy
import pyarrow
import torch
from pyarrow import compute, types
from transformers.trainer_utils import has_length

MIN_ROWS, MAX_EXTREMES = 4, 10
# An Arrow table is measured whole. Other rows may be costly to fetch, or endless.
SCAN_SECONDS, MAX_STREAMED_ROWS, MAX_FETCHED_ROWS = 1.0, 1000, 100_000
ARROW_BATCH_ROWS = 10_000
# Each kind of measure, with the end at which it breaks things. The most telling come first.
_EXTREMES = (
    ("errors", max),
    ("length", max),
    ("count", max),
    ("largest", max),
    ("smallest", min),
    ("length", min),
)

# The key is the kind of measure and what it measures, and the value has a number for each row.
Measures = dict[tuple[str, str], Any]


@dataclass(frozen=True)
class Sample:
    """Holds the indices of the picked rows. The ordinary ones can take the place of every extreme one."""

    extremes: list[int]
    ordinary: list[int]
    streamed: list[Any] | None  # A stream may not give the same rows again.

    def of(self, dataset: Any, extremes: int = MAX_EXTREMES) -> Any:
        """Returns the first `extremes` extreme rows, filled up with ordinary ones, as a like data set."""
        indices = [*self.extremes[:extremes], *self.ordinary][: len(self.ordinary)]
        if self.streamed is not None:
            rows = [self.streamed[index] for index in indices]
            if isinstance(dataset, datasets.IterableDataset):
                return datasets.IterableDataset.from_generator(lambda: iter(rows), dataset.features)
            return (_SizedStream if has_length(dataset) else _Stream)(dataset, rows)
        if isinstance(dataset, datasets.Dataset):
            return dataset.select(indices, keep_in_memory=True)
        return _Subset(dataset, indices)


def pick(dataset: Any, special_ids: Sequence[int]) -> Sample:
    """Picks the longest and the shortest rows, and those with the largest ids or the most special tokens."""
    streamed = None
    if isinstance(dataset, torch.utils.data.IterableDataset):
        streamed = list(_for_a_while(itertools.islice(dataset, MAX_STREAMED_ROWS)))
        indices: Sequence[int] = range(len(streamed))
        measures = _by_measure([_measure_row(row, special_ids) for row in streamed])
    elif _is_flat_table(dataset):
        indices, measures = range(len(dataset)), _measure_table(dataset, special_ids)
    else:
        order = random.Random(0).sample(range(len(dataset)), min(len(dataset), MAX_FETCHED_ROWS))
        fetched = dict(
            _for_a_while((index, _fetch_and_measure(dataset, index, special_ids)) for index in order)
        )
        indices, measures = list(fetched), _by_measure(list(fetched.values()))
    extremes: list[int] = []
    for kind, end in _EXTREMES:
        for values in (values for (each, _), values in measures.items() if each == kind):
            at = int(values.argmax() if end is max else values.argmin())
            if values.min() < values.max() and values[at] not in values[extremes]:
                extremes.append(at)
    extremes = extremes[:MAX_EXTREMES]
    lengths = sum(
        (each for (kind, _), each in measures.items() if kind == "length"), numpy.zeros(len(indices))
    )
    by_length = numpy.argsort(lengths, kind="stable")
    others = by_length[~numpy.isin(by_length, extremes)]
    shortish = itertools.cycle(others[len(others) // 4 :] if len(others) else by_length)
    ordinary = itertools.islice(shortish, max(len(extremes) + 1, MIN_ROWS))
    return Sample([indices[at] for at in extremes], [indices[at] for at in ordinary], streamed)


def _for_a_while(rows: Iterator[Any]) -> Iterator[Any]:
    deadline = time.monotonic() + SCAN_SECONDS
    for count, row in enumerate(rows, start=1):
        yield row
        if count >= MIN_ROWS and time.monotonic() > deadline:
            return


def _fetch_and_measure(dataset: Any, index: int, special_ids: Sequence[int]) -> Measures:
    try:
        return _measure_row(dataset[index], special_ids)
    except Exception:  # A row that cannot be fetched, such as a damaged image, is an extreme too.
        return {("errors", ""): 1}


def _by_measure(rows: Sequence[Measures]) -> Measures:
    keys = dict.fromkeys(key for row in rows for key in row)
    return {key: numpy.array([row.get(key, 0) for row in rows]) for key in keys}


def _measure_row(value: Any, special_ids: Sequence[int], name: str = "") -> Measures:
    if isinstance(value, Mapping | tuple):
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        parts = (_measure_row(item, special_ids, f"{name}.{key}") for key, item in items)
        return {key: number for part in parts for key, number in part.items()}
    try:
        array = numpy.asarray(value).ravel()
    except (ValueError, TypeError, RuntimeError):  # It is ragged, or a tensor that numpy cannot hold.
        array = None
    if array is None or array.dtype.kind in "OU":
        return {("length", name): len(str(value))}
    found: Measures = {("length", name): len(array)}
    if len(array) and array.dtype.kind == "i":
        found |= {("largest", name): array.max(), ("smallest", name): array.min()}
        found |= {("count", f"{name} {each}"): (array == each).sum() for each in _counted(name, special_ids)}
    return found


def _counted(column: str, special_ids: Sequence[int]) -> Sequence[int]:
    return special_ids if column.endswith("input_ids") else ()


def _is_flat_table(dataset: Any) -> bool:
    if not isinstance(dataset, datasets.Dataset) or dataset.format["type"] == "custom":
        return False
    return not any(types.is_nested(getattr(kind, "value_type", kind)) for kind in dataset.data.schema.types)


def _measure_table(dataset: datasets.Dataset, special_ids: Sequence[int]) -> Measures:
    parts = defaultdict(list)
    for batch in dataset.with_format("arrow").iter(ARROW_BATCH_ROWS):
        for name in batch.column_names:
            for key, values in _measure_column(batch[name].combine_chunks(), special_ids, name):
                parts[key].append(values)
    return {key: numpy.concatenate(values) for key, values in parts.items()}


def _measure_column(column: Any, special_ids: Sequence[int], name: str) -> Iterator[tuple[Any, Any]]:
    rows = numpy.arange(len(column))
    if column.type in (pyarrow.string(), pyarrow.large_string()):
        yield ("length", name), compute.binary_length(column).fill_null(0).to_numpy()
    elif isinstance(column, pyarrow.ListArray | pyarrow.LargeListArray | pyarrow.FixedSizeListArray):
        lengths = compute.list_value_length(column).fill_null(0).to_numpy()
        yield ("length", name), lengths
        rows, column = rows.repeat(lengths), column.flatten()
        for each in _counted(name, special_ids) if types.is_integer(column.type) else ():
            has_it = column.to_numpy(zero_copy_only=False) == each
            yield ("count", f"{name} {each}"), numpy.bincount(rows[has_it], minlength=len(lengths))
        yield from _bounds(column, rows, len(lengths), name)
    else:
        yield from _bounds(column, rows, len(column), name)


def _bounds(numbers: Any, rows: Any, count: int, name: str) -> Iterator[tuple[Any, Any]]:
    """Yields each row's largest and smallest integer. Only one beyond 0 can be out of an index's range."""
    if types.is_integer(numbers.type):
        values = numbers.fill_null(0).to_numpy().astype(numpy.int64)
        for kind, reduction in (("largest", numpy.maximum), ("smallest", numpy.minimum)):
            reduction.at(found := numpy.zeros(count, numpy.int64), rows, values)
            yield (kind, name), found


class _StandIn:
    """Stands in for a script's data set, whose own attributes its Trainer may read."""

    def __init__(self, dataset: Any, items: list[Any]) -> None:
        self._dataset, self._items = dataset, items

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # A loader would fetch the data set's own rows through __getitems__.
            raise AttributeError(name)
        return getattr(self._dataset, name)


class _Subset(_StandIn, torch.utils.data.Dataset[Any]):
    def __getitem__(self, index: int) -> Any:
        return self._dataset[self._items[index]]

    def __len__(self) -> int:
        return len(self._items)


class _Stream(_StandIn, torch.utils.data.IterableDataset[Any]):
    def __iter__(self) -> Iterator[Any]:
        return iter(self._items)


class _SizedStream(_Stream):
    def __len__(self) -> int:
        return len(self._items)
