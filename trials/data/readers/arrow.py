"""Reads Parquet files, Arrow files and `datasets.Dataset` objects."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.parquet as pq

from trials.data.columns import ColumnFinder
from trials.data.table import Origin, Table

if TYPE_CHECKING:
    from datasets import Dataset

BATCH_ROWS = 1024
READ_BUFFER_BYTES = 1 << 20


def read_parquet(origin: Origin, finder: ColumnFinder) -> Table:
    schema = pq.read_schema(origin.name)

    def batches(columns: list[str]) -> Iterator[pa.RecordBatch]:
        # With a buffer, a large row group is not read whole.
        with pq.ParquetFile(origin.name, buffer_size=READ_BUFFER_BYTES, pre_buffer=False) as file:
            yield from file.iter_batches(BATCH_ROWS, columns=columns, use_threads=False)

    return _table(origin, finder, schema.names, _features(schema), batches)


def read_arrow(origin: Origin, finder: ColumnFinder, is_stream: bool) -> Table:
    def mapped() -> pa.Table:
        with pa.memory_map(origin.name) as file:
            return (pa.ipc.open_stream if is_stream else pa.ipc.open_file)(file).read_all()

    def batches(columns: list[str]) -> list[pa.RecordBatch]:
        return mapped().select(columns).to_batches(BATCH_ROWS)

    schema = mapped().schema
    return _table(origin, finder, schema.names, _features(schema), batches)


def read_dataset(origin: Origin, dataset: "Dataset", finder: ColumnFinder) -> Table:
    def batches(columns: list[str]) -> Iterator[pa.Table]:
        return dataset.with_format("arrow", columns=columns).iter(BATCH_ROWS)

    return _table(origin, finder, dataset.column_names, dataset.features, batches)


def _table(
    origin: Origin,
    finder: ColumnFinder,
    header: list[str],
    features: Mapping[str, Any],
    batches: Callable[[list[str]], Iterable[pa.RecordBatch | pa.Table]],
) -> Table:
    columns = finder.find(header, origin.name)

    def cells(column: pa.Array | pa.ChunkedArray) -> list[Any]:
        values = column.to_pylist()
        # `datasets` stores objects of uneven shapes, as messages are, as JSON text.
        if finder.rows_may_differ and "arrow.json" in str(column.type):
            return [_decoded(value, column.type) for value in values]
        return values

    def rows() -> Iterator[tuple[Any, ...]]:
        for batch in batches(list(dict.fromkeys(columns.values()))):
            yield from zip(*(cells(batch[column]) for column in columns.values()), strict=True)

    names = {role: _class_names(features.get(column)) for role, column in columns.items()}
    return Table(origin, columns, lambda: origin.numbered(rows()), class_names=names)


def _decoded(value: Any, kind: pa.DataType) -> Any:
    if isinstance(value, list):
        return [_decoded(item, kind.value_type) for item in value]
    if isinstance(value, dict):
        return {name: _decoded(item, kind.field(name).type) for name, item in value.items()}
    return json.loads(value) if value is not None and isinstance(kind, pa.JsonType) else value


def _features(schema: pa.Schema) -> Mapping[str, Any]:
    if b"huggingface" not in (schema.metadata or {}):
        return {}
    from datasets import Features  # It is slow to import, and most files do without it.

    return Features.from_arrow_schema(schema)


def _class_names(feature: Any) -> list[str]:
    """Returns the names of a ClassLabel, or of a list of them."""
    return list(getattr(getattr(feature, "feature", feature), "names", None) or [])
