"""Turns SIGINT, SIGTERM, SIGHUP and the end of the time budget into an orderly end."""

import math
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
# Kubernetes and most clouds allow 30 seconds. Whatever is left undone, a resume or `sync` finishes.
MAX_SECONDS_TO_STOP = 26
_MAX_TIMER_SECONDS = 10**8


class Interrupted(BaseException):
    def __init__(self, exit_status: int, message: str = "Interrupted.") -> None:
        super().__init__(message)
        self.exit_status = exit_status


@dataclass(frozen=True)
class Deadline:
    at: float = math.inf  # on the monotonic clock
    reason: str = ""

    @property
    def has_passed(self) -> bool:
        return time.monotonic() >= self.at


class Signals:
    """Raises `Interrupted` when a signal comes, or only records it inside a `deferred` block."""

    def __init__(self) -> None:
        self.began = time.monotonic()
        self.received: signal.Signals | None = None
        self.deadline = Deadline()  # Whatever runs jobs stops them then.
        self._is_deferred = False
        self._last_resort = threading.Timer(MAX_SECONDS_TO_STOP, self._exit)
        self._last_resort.daemon = True

    def install(self) -> None:
        for number in STOP_SIGNALS:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                signal.signal(number, self._receive)

    @contextmanager
    def deferred(self) -> Iterator[None]:
        self.install()  # ray.init has installed a handler of its own.
        self._is_deferred = True
        try:
            yield
        finally:
            self._is_deferred = False

    @contextmanager
    def within_deadline(self) -> Iterator[None]:
        """Interrupts work that has nothing to save, such as reading the data, when the deadline passes."""
        if (seconds := self.deadline.at - time.monotonic()) > _MAX_TIMER_SECONDS:
            yield
            return
        before = signal.signal(signal.SIGALRM, self._expire)
        signal.setitimer(signal.ITIMER_REAL, max(seconds, 0.001))
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, before)

    def _receive(self, number: int, frame: Any) -> None:
        if self.received is None:
            self.received = signal.Signals(number)
            self._last_resort.start()
        elif number == signal.SIGHUP:  # The shell and the kernel each send one.
            return
        if not self._is_deferred:
            raise Interrupted(128 + number)

    def _expire(self, number: int, frame: Any) -> None:
        if not self._is_deferred:
            problem = f"{self.deadline.reason}, and the inputs or the cluster were not yet ready"
            raise Interrupted(1, f"Stopped: {problem}. Raise search.max_minutes.")

    def _exit(self) -> None:
        """Ends a stop that hangs, as on a lost file server. Ray and the trials end with this process."""
        assert self.received is not None
        with suppress(OSError):
            os.write(2, f"The stop took over {MAX_SECONDS_TO_STOP} seconds, and is cut short.\n".encode())
        os._exit(128 + self.received)
