"""The append-only file of a sweep's events. Everything else that is shown or stored follows from it."""

import json
import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from orchestrator.ledger.state import Event, SweepState
from trials.errors import InputError
from trials.storage import StorageFailed

FORMAT = 1
# These decide what a resume repeats, so they must survive a power cut.
_SYNCED = ("sweep_started", "trial_ended", "sweep_ended")


class Ledger:
    def __init__(self, path: Path) -> None:
        """Only the holder of the sweep's lock may open its ledger for writing."""
        self.path = path
        self.state = SweepState()
        self.listeners: list[Callable[[Event], None]] = []
        self._lock = threading.RLock()
        self._size = 0
        for event, self._size in read_events(path):
            self.state.apply(event)
        self._file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        os.ftruncate(self._file, self._size)  # a kill may have left half a line

    def append(self, kind: str, **fields: Any) -> None:
        with self._lock:
            header = {} if self._size else {"format": FORMAT}
            line = json.dumps({**header, "event": kind, "time": time.time(), **_encoded(fields)}) + "\n"
            self._write(line.encode(), sync=kind in _SYNCED)
            event = json.loads(line, object_hook=_decoded)
            self.state.apply(event)
            for listener in self.listeners:
                listener(event)

    def close(self) -> None:
        with self._lock:
            os.close(self._file)
            self._file = -1  # MLflow's thread may still append, and the number may go to another file

    def _write(self, line: bytes, sync: bool) -> None:
        try:
            written = 0
            while written < len(line):
                written += os.write(self._file, line[written:])
            if sync:
                os.fsync(self._file)
        except OSError as error:
            os.ftruncate(self._file, self._size)
            raise StorageFailed(f"cannot write the ledger {self.path}: {error.strerror}") from error
        self._size += len(line)


def read_events(path: Path, offset: int = 0) -> Iterator[tuple[Event, int]]:
    """Each whole event from a byte offset on, with the offset after it."""
    if not path.exists():
        return
    with path.open("rb") as file:
        file.seek(offset)
        for number, line in enumerate(file, start=1):
            if not line.endswith(b"\n"):
                return
            try:
                event = json.loads(line, object_hook=_decoded)
                event["event"], event["time"]
            except (ValueError, KeyError, TypeError):
                raise InputError(
                    f"{path}:{number}: this line is damaged. Delete it and the lines after it "
                    "to go back to the last good state"
                ) from None
            if event.get("format", FORMAT) > FORMAT:
                raise InputError(
                    f"{path} has format {event['format']}, from a newer release. Upgrade to open it"
                )
            offset += len(line)
            yield event, offset


def read_state(path: Path) -> SweepState:
    state = SweepState()
    for event, _ in read_events(path):
        state.apply(event)
    return state


def _encoded(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, dict):
        return {key: _encoded(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_encoded(item) for item in value]
    return {"$float": str(value)} if isinstance(value, float) and not math.isfinite(value) else value


def _decoded(mapping: dict[str, Any]) -> Any:
    return float(mapping["$float"]) if mapping.keys() == {"$float"} else mapping
