"""Turns SIGINT and SIGTERM into an orderly end."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class Interrupted(BaseException):
    def __init__(self, number: int) -> None:
        self.exit_status = 128 + number


class Signals:
    """Raises `Interrupted` when a signal comes, or only records it inside a `deferred` block."""

    def __init__(self) -> None:
        self.received: signal.Signals | None = None
        self._is_deferred = False

    def install(self) -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._receive)

    @contextmanager
    def deferred(self) -> Iterator[None]:
        self.install()  # ray.init has installed a handler of its own.
        self._is_deferred = True
        try:
            yield
        finally:
            self._is_deferred = False

    def _receive(self, number: int, frame: Any) -> None:
        self.received = self.received or signal.Signals(number)
        if not self._is_deferred:
            raise Interrupted(number)
