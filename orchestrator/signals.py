"""Turns SIGINT, SIGTERM, SIGHUP and the end of the time budget into an orderly end."""

import faulthandler
import functools
import math
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
# Kubernetes and most clouds allow 30 seconds. Whatever is left undone, a resume or `sync` finishes.
MAX_SECONDS_TO_STOP, SECONDS_TO_TELL = 26, 2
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
        self.on_cut_short: Callable[[Interrupted], None] | None = None  # It is called in another thread.
        self._is_deferred = False

    def install(self) -> None:
        for number in STOP_SIGNALS:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                signal.signal(number, self._receive)
        signal.set_wakeup_fd(self._wakeups, warn_on_full_buffer=False)

    @contextmanager
    def deferred(self) -> Iterator[None]:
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
        elif number == signal.SIGHUP:  # The shell and the kernel each send one.
            return
        if not self._is_deferred:
            raise Interrupted(128 + number)

    def _expire(self, number: int, frame: Any) -> None:
        if not self._is_deferred:
            raise self._too_late()

    def _too_late(self) -> Interrupted:
        problem = f"{self.deadline.reason}, and the inputs or the cluster were not yet ready"
        return Interrupted(1, f"Stopped: {problem}. Raise search.max_minutes.")

    @functools.cached_property
    def _wakeups(self) -> int:
        """Lets a thread hear of each signal, since no handler runs while native code waits, as on a query."""
        reading, writing = os.pipe()
        os.set_blocking(writing, False)
        os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))  # A fork's signals are its own.
        threading.Thread(target=self._listen, args=(reading,), daemon=True).start()
        return writing

    def _listen(self, wakeups: int) -> None:
        while True:
            if self._handles(number := os.read(wakeups, 1)[0]):
                last_resort = threading.Timer(MAX_SECONDS_TO_STOP, self._cut_short, [number])
                last_resort.daemon = True
                last_resort.start()

    def _handles(self, number: int) -> bool:
        return signal.getsignal(number) in (self._receive, self._expire)

    def _cut_short(self, number: int) -> None:
        """Ends a stop that hangs, as on a lost file server. Ray and the trials end with this process."""
        if number != signal.SIGALRM:
            self.received = self.received or signal.Signals(number)
            cause = Interrupted(128 + self.received, f"Interrupted by {self.received.name}.")
        elif self._handles(number):
            cause = self._too_late()
        else:  # The work has ended in order.
            return
        telling = threading.Thread(target=self._tell, args=(cause,))  # Even a write to the terminal may hang.
        telling.start()
        telling.join(SECONDS_TO_TELL)
        os._exit(cause.exit_status)

    def _tell(self, cause: Interrupted) -> None:
        text = f"{cause} The stop took over {MAX_SECONDS_TO_STOP} seconds, and is cut short."
        with suppress(OSError):
            faulthandler.dump_traceback(2)
            os.write(2, f"{text}\n".encode())
        if tell := self.on_cut_short:
            tell(Interrupted(cause.exit_status, text))
