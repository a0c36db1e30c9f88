"""Keeps the rows that are done beside the output, until the last one is."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from orchestrator.ledger.sweep_dir import take_lock
from trials.errors import InputError

Record = dict[str, Any]
FORMAT = 1


class Journal:
    """Holds a line that says what the job is, then one for each row. A kill can tear only the last ones."""

    def __init__(self, output: Path) -> None:
        self.path = output.with_name(f"{output.name}.partial")
        self.done = 0
        self.failed = 0
        self.first_failure: Record | None = None
        self._output = output
        self._heading = b""

    @contextmanager
    def locked(self) -> Iterator[None]:
        path = self.path.with_name(f".{self._output.name}.lock")
        with take_lock(path, f"{self._output}: another job is writing it. Wait, or choose another --output"):
            try:
                yield
            finally:
                path.unlink(missing_ok=True)

    def resume(self, job: dict[str, Any], restart: bool) -> None:
        """Takes up the saved rows. `job` has a fingerprint for each thing that the results depend on."""
        self._heading = _line({"format": FORMAT, **job})
        if restart:
            self.remove()
        if not self.path.exists():
            return
        with self.path.open("r+b") as file:
            heading = file.readline()
            if not heading.endswith(b"\n") and self._heading.startswith(heading[:10]):
                file.truncate(0)
                return
            self._check_same_job(_parsed(heading), job)
            whole = file.tell()
            while (record := _parsed(file.readline())).get("row") == self.done + 1:
                self._count(record)
                whole = file.tell()
            file.truncate(whole)

    def append(self, records: Iterable[Record]) -> None:
        records = list(records)
        with self.path.open("ab") as file:
            file.write((b"" if file.tell() else self._heading) + b"".join(map(_line, records)))
            file.flush()
            os.fsync(file.fileno())
        for record in records:
            self._count(record)

    def records(self) -> Iterator[Record]:
        with self.path.open("rb") as file:
            file.readline()
            yield from map(json.loads, file)

    def remove(self) -> None:
        self.path.unlink(missing_ok=True)

    def _count(self, record: Record) -> None:
        self.done += 1
        if "error" in record:
            self.failed += 1
            self.first_failure = self.first_failure or record

    def _check_same_job(self, earlier: Record, job: dict[str, Any]) -> None:
        ways_out = "Add --restart to discard it, or choose another --output"
        if earlier.get("format") != FORMAT:
            raise InputError(f"{self.path}: this is not a job that can be continued. {ways_out}")
        if changed := [name for name, value in job.items() if earlier.get(name) != value]:
            raise InputError(
                f"{self.path}: the {' and the '.join(changed)} changed since this job stopped. {ways_out}"
            )


def _line(record: Record) -> bytes:
    return json.dumps(record, separators=(",", ":")).encode() + b"\n"


def _parsed(line: bytes) -> Record:
    try:
        record = json.loads(line) if line.endswith(b"\n") else {}
    except ValueError:
        return {}
    return record if isinstance(record, dict) else {}
