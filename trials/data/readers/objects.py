"""Reads the Python objects that a hub data set or a loader gives."""

from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd
from datasets import Dataset

from trials.data.columns import ColumnFinder
from trials.data.readers.arrow import read_dataset
from trials.data.readers.records import read_records
from trials.data.table import Origin, PlacedRow, Table


def read_object(origin: Origin, data: Any, finder: ColumnFinder) -> Table:
    if isinstance(data, Dataset):
        return read_dataset(origin, data, finder)
    if isinstance(data, pd.DataFrame):
        return _read_frame(origin, data, finder)
    if isinstance(data, Sequence) and not isinstance(data, str):
        return read_records(
            origin, lambda: ((origin.row(number), row) for number, row in enumerate(data, 1)), finder
        )
    raise origin.error(f"this is a {type(data).__name__}. Return a Dataset, a DataFrame or a list of dicts.")


def _read_frame(origin: Origin, frame: pd.DataFrame, finder: ColumnFinder) -> Table:
    header = [str(name) for name in frame.columns]
    columns = finder.find(header, origin.name)
    chosen = frame.iloc[:, [header.index(column) for column in columns.values()]]

    def rows() -> Iterator[PlacedRow]:
        for number, cells in enumerate(chosen.itertuples(index=False, name=None), 1):
            yield origin.row(number), [None if cell is pd.NA else cell for cell in cells]

    return Table(origin, columns, rows)
