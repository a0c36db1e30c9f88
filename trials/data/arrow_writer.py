"""Writes a split as an Arrow stream, a chunk at a time."""

import hashlib
import json
from array import array
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from trials.data.conversations.layouts import KINDS
from trials.spec import Role

CHUNK_CHARACTERS = 1 << 20
ARROW_TYPES = {
    "text": pa.string(),
    "class": pa.int64(),
    "number": pa.float32(),
    "words": pa.list_(pa.string()),
    "tags": pa.list_(pa.int64()),
    "classes": pa.list_(pa.int64()),
    **dict.fromkeys(KINDS, pa.string()),
}
_LABEL_TYPES = {"class": pa.string(), "tags": pa.list_(pa.string()), "classes": pa.list_(pa.string())}
_TYPES_BY_NAME = ARROW_TYPES | _LABEL_TYPES


class SplitWriter:
    """Keeps labels by name in a temporary file, since their ids are known only after the last row."""

    def __init__(self, temporary: Path, roles: Sequence[Role]) -> None:
        self.input_hashes = array("Q")
        self.digest = hashlib.sha256()
        self.labels: set[str] = set()
        self._temporary = temporary
        self._roles = roles
        self._schema = pa.schema([(role.name, _TYPES_BY_NAME[role.kind]) for role in roles])
        self._file = pa.OSFile(str(temporary), "wb")
        self._stream = pa.ipc.new_stream(self._file, self._schema)
        self._chunk: list[list[Any]] = []
        self._chunk_size = 0

    def __len__(self) -> int:
        return len(self.input_hashes)

    def add(self, row: list[Any], input_hash: int) -> None:
        content = json.dumps(row).encode()
        self.digest.update(content)
        self.input_hashes.append(input_hash)
        self._chunk.append(row)
        self._chunk_size += len(content)
        if self._chunk_size >= CHUNK_CHARACTERS:
            self._flush()

    def close(self) -> None:
        with self._file, self._stream:
            self._flush()

    def row(self, index: int) -> list[Any]:
        return [column[index].as_py() for column in self._mapped().columns]

    def publish(self, path: Path, labels: Sequence[str]) -> None:
        """Writes the finished split, in which each label is its index in `labels`."""
        names = pa.array(labels, pa.string())
        schema = pa.schema([(role.name, ARROW_TYPES[role.kind]) for role in self._roles])
        finished = self._temporary.with_suffix(".final")
        with pa.OSFile(str(finished), "wb") as file, pa.ipc.new_stream(file, schema) as stream:
            for batch in self._mapped().to_batches():
                columns = [_with_label_ids(batch[role.name], role, names) for role in self._roles]
                stream.write_batch(pa.record_batch(columns, schema=schema))
        # A rename leaves an older file intact for any process that has it mapped.
        finished.replace(path)

    def _flush(self) -> None:
        if self._chunk:
            columns = list(zip(*self._chunk, strict=True))
            for role, column in zip(self._roles, columns, strict=True):
                if role.kind in _LABEL_TYPES:
                    self.labels.update(column if role.kind == "class" else chain(*column))
            self._stream.write_batch(pa.record_batch(columns, schema=self._schema))
            self._chunk, self._chunk_size = [], 0

    def _mapped(self) -> pa.Table:
        with pa.memory_map(str(self._temporary)) as file:
            return pa.ipc.open_stream(file).read_all()


def _with_label_ids(column: pa.Array, role: Role, names: pa.Array) -> pa.Array:
    if role.kind == "tags":
        return pa.ListArray.from_arrays(column.offsets, pc.index_in(column.values, names))
    if role.kind == "classes":
        ids = pa.table({"row": pc.list_parent_indices(column), "id": pc.index_in(column.values, names)})
        ordered = ids.sort_by([("row", "ascending"), ("id", "ascending")])["id"]
        return pa.ListArray.from_arrays(column.offsets, ordered.combine_chunks())
    return pc.index_in(column, names) if role.kind == "class" else column
