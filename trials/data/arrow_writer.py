"""Writes a split as an Arrow stream, a chunk at a time."""

import hashlib
import json
from array import array
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from trials.data.labels import Labels
from trials.spec import Role

CHUNK_CHARACTERS = 1 << 20
ARROW_TYPES = {
    "text": pa.string(),
    "class": pa.int64(),
    "number": pa.float32(),
    "words": pa.list_(pa.string()),
    "tags": pa.list_(pa.int64()),
}


class SplitWriter:
    """Keeps a draft with provisional label ids, which `publish` replaces with the final ones."""

    def __init__(self, draft: Path, roles: Sequence[Role], labels: Labels) -> None:
        self.input_hashes = array("Q")
        self.digest = hashlib.sha256()
        self.label_ids: set[int] = set()
        self._draft = draft
        self._roles = roles
        self._labels = labels
        self._schema = pa.schema([(role.name, ARROW_TYPES[role.kind]) for role in roles])
        self._file = pa.OSFile(str(draft), "wb")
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

    def finish(self) -> None:
        self._flush()
        self._stream.close()
        self.close()

    def close(self) -> None:
        self._file.close()

    def row(self, index: int) -> list[Any]:
        for batch in self._draft_batches():
            if index < len(batch):
                return [column[index].as_py() for column in batch.columns]
            index -= len(batch)
        raise IndexError(index)

    def publish(self, path: Path) -> None:
        final_ids = pa.array(self._labels.final_ids(), pa.int64())
        finished = self._draft.with_suffix(".final")
        with pa.OSFile(str(finished), "wb") as file, pa.ipc.new_stream(file, self._schema) as stream:
            for batch in self._draft_batches():
                columns = [_renumbered(batch[role.name], role, final_ids) for role in self._roles]
                stream.write_batch(pa.record_batch(columns, schema=self._schema))
        # A rename leaves an older file intact for any process that has it mapped.
        finished.replace(path)

    def _flush(self) -> None:
        if self._chunk:
            columns = zip(self._roles, zip(*self._chunk, strict=True), strict=True)
            values = [self._numbered(column, role) for role, column in columns]
            self._stream.write_batch(pa.record_batch(values, schema=self._schema))
            self._chunk, self._chunk_size = [], 0

    def _numbered(self, column: Sequence[Any], role: Role) -> Sequence[Any]:
        number = self._labels.provisional_id
        if role.kind == "class":
            column = [number(label) for label in column]
            self.label_ids.update(column)
        elif role.kind == "tags":
            column = [[number(tag) for tag in tags] for tags in column]
            self.label_ids.update(*column)
        return column

    def _draft_batches(self) -> Iterator[pa.RecordBatch]:
        with pa.OSFile(str(self._draft)) as file:
            yield from pa.ipc.open_stream(file)


def _renumbered(column: pa.Array, role: Role, final_ids: pa.Array) -> pa.Array:
    if role.kind == "class":
        return final_ids.take(column)
    if role.kind == "tags":
        return pa.ListArray.from_arrays(column.offsets, final_ids.take(column.values))
    return column
