"""Fetches a batch's rows straight from Arrow's buffers, several times as fast as `datasets` does."""

from bisect import bisect_right
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import pyarrow
from datasets import Dataset

Cell = Callable[[int], Any]


class TokenizedRows(Dataset):
    """Reads the file in place. A data loader calls `__getitems__`, and all else is as in any Dataset."""

    def __getitems__(self, keys: list[int]) -> list[dict[str, Any]]:
        if self.format["type"] is not None or self.format["columns"] != self.column_names:
            return super().__getitems__(keys)
        if "reader" not in vars(self):
            self.reader = _Reader(self.data.table)
        return [self.reader.row(key) for key in keys]

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the reader, because a copy may lose columns, and a worker maps the file itself."""
        return {name: value for name, value in vars(self).items() if name != "reader"}


class _Reader:
    def __init__(self, table: pyarrow.Table) -> None:
        batches = [batch for batch in table.to_batches() if len(batch)]
        self._starts = [0, *accumulate(map(len, batches))]
        self._cells = [{name: _cell_of(batch[name]) for name in table.column_names} for batch in batches]

    def row(self, index: int) -> dict[str, Any]:
        batch = bisect_right(self._starts, index) - 1
        at = index - self._starts[batch]
        return {name: cell(at) for name, cell in self._cells[batch].items()}


def _cell_of(column: pyarrow.Array) -> Cell:
    if _holds_numbers(column):
        return column.to_numpy().item
    if pyarrow.types.is_list(column.type) and not column.null_count and _holds_numbers(column.values):
        offsets, values = column.offsets.to_numpy(), column.values.to_numpy()
        return lambda at: values[offsets[at] : offsets[at + 1]].tolist()
    return lambda at: column[at].as_py()


def _holds_numbers(column: pyarrow.Array) -> bool:
    is_number = pyarrow.types.is_integer(column.type) or pyarrow.types.is_floating(column.type)
    return is_number and not column.null_count
