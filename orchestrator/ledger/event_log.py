"""Reads and writes the append-only file of a sweep's events. All other records follow from it."""

import json
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from orchestrator.config.swept_secrets import SweptMasks
from orchestrator.ledger.events import (
    Event,
    SweepEnded,
    SweepStarted,
    TrialCreated,
    TrialEnded,
    TrialEvent,
    from_line,
    to_line,
)
from orchestrator.ledger.masking import masked_event
from orchestrator.ledger.state import SweepState
from trials.errors import InputError
from trials.masking import known
from trials.masking.settings import find_secrets
from trials.storage import StorageFailed, temporary_path

FORMAT = 1
# These decide what a resume repeats, so they must survive a power cut.
_SYNCED = (SweepStarted, TrialEnded, SweepEnded)


class Ledger:
    def __init__(self, path: Path) -> None:
        """Opens a ledger for writing, which only the holder of the sweep's lock may do."""
        self.path = path
        self.state = SweepState()
        self.listeners: list[Callable[[Event], None]] = []
        self._lock = threading.RLock()
        self._size = 0
        for event, self._size in read_events(path):
            self.state.apply(event)
        self._file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        os.ftruncate(self._file, self._size)  # a kill may have left half a line

    def append(self, event: Event) -> None:
        with self._lock:
            event = masked_event(event, SweptMasks(known.current()))
            line = to_line(event) if self._size else to_line(event, format=FORMAT)
            self._write(line.encode(), sync=isinstance(event, _SYNCED))
            event = from_line(line)  # as a resume will see it
            self.state.apply(event)
            for listener in self.listeners:
                listener(event)

    def begin(self, first: Sequence[Event]) -> None:
        """Writes an empty ledger's first events, so that a kill leaves all of them or none."""
        first = [masked_event(event, SweptMasks(known.current())) for event in first]
        lines = [to_line(first[0], format=FORMAT), *map(to_line, first[1:])]
        draft = temporary_path(self.path)
        self.close()
        self._file = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_TRUNC, 0o666)
        self._write("".join(lines).encode(), sync=True)
        draft.replace(self.path)
        for line in lines:
            self.state.apply(from_line(line))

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
    """Yields each whole event from a byte offset on, with the offset after it.

    The events are masked, since an earlier release knew fewer secrets.
    """
    if not path.exists():
        return
    created: set[str] | None = None if offset else set()
    masks = SweptMasks(known.current())
    with path.open("rb") as file:
        file.seek(offset)
        for number, line in enumerate(file, start=1):
            if not line.endswith(b"\n"):
                return
            try:
                if offset == 0 and (format := json.loads(line)["format"]) > FORMAT:
                    raise InputError(f"{path} has format {format}, from a newer release. Upgrade to open it")
                event = from_line(line)
                if isinstance(event, SweepStarted):
                    masks = SweptMasks.of_stored(masks.secrets | find_secrets(event.config), event.config)
                event = masked_event(event, masks)
                if created is not None and isinstance(event, TrialEvent):
                    if isinstance(event, TrialCreated):
                        created.add(event.trial)
                    elif event.trial not in created:
                        raise KeyError(event.trial)
            except (ValueError, KeyError, TypeError, AttributeError):
                raise _damaged(path, number) from None
            offset += len(line)
            yield event, offset


def read_state(path: Path) -> SweepState:
    state = SweepState()
    for number, (event, _) in enumerate(read_events(path), start=1):
        try:
            state.apply(event)
        except (LookupError, TypeError):  # It may name a trial whose own line is lost.
            raise _damaged(path, number) from None
    return state


def config_as_stored(path: Path) -> dict[str, Any]:
    """Returns the last start's config without further masking, which is how its release has hashed it."""
    config: dict[str, Any] = {}
    with suppress(OSError, ValueError, KeyError, TypeError), path.open("rb") as file:
        for event in map(from_line, file):
            config = event.config if isinstance(event, SweepStarted) else config
    return config


def _damaged(path: Path, number: int) -> InputError:
    advice = "Delete it and the lines after it to go back to the last good state"
    return InputError(f"{path}:{number}: this line is damaged. {advice}")
