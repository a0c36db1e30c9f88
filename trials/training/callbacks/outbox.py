"""Holds a trial's records back while its best model is being written, so that training need not wait.

The head node sees the same records in the same order, and hears of a score only once its weights are stored.
"""

from collections.abc import Callable
from concurrent.futures import Future

from trials.records import Record


class Outbox:
    def __init__(self, send: Callable[[Record], None]) -> None:
        self._send = send
        self._write: Future[None] | None = None
        self._held: list[Record] = []

    @property
    def is_holding(self) -> bool:
        return self._write is not None

    def hold_until(self, write: Future[None] | None) -> None:
        self._write = write

    def send(self, record: Record) -> None:
        if self._write is None:
            self._send(record)
        else:
            self._held.append(record)

    def flush_if_written(self) -> None:
        if self._write is not None and self._write.done():
            self.flush()

    def flush(self) -> None:
        """Waits for the write. If it has failed, this raises its error, and drops the records after it."""
        write, held = self._write, self._held
        self._write, self._held = None, []
        if write is not None:
            write.result()
        for record in held:
            self._send(record)
