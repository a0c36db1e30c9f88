"""Lets a job's process show that it makes progress, and give its stack when it is asked to."""

import contextlib
import faulthandler
import functools
import math
import os
import signal
import socket
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any

BEAT = b"\0"  # No stack holds this byte, so the two share a socket.
STACK_SIGNAL = signal.SIGUSR2
SECONDS_BETWEEN_BEATS = 0.1


class Heartbeat:
    """Writes single bytes without waiting, so that any thread or data-loader worker may beat."""

    def __init__(self, pipe: Connection) -> None:
        self._socket = socket.socket(fileno=os.dup(pipe.fileno()))
        self._socket.setblocking(True)  # A script's default timeout would change the pipe's mode too.
        self._sent_at = -math.inf

    def beat(self) -> None:
        if (now := time.monotonic()) - self._sent_at > SECONDS_BETWEEN_BEATS:
            self._sent_at = now
            with contextlib.suppress(OSError):
                self._socket.send(BEAT, socket.MSG_DONTWAIT)

    def start(self) -> None:
        # The handler is C code, so it answers even if the job hangs with the GIL held.
        faulthandler.register(STACK_SIGNAL, self._socket)
        self._beat_at_passes()
        self._beat_at_progress_bars()
        self.beat()

    def _beat_at_passes(self) -> None:
        """Covers each micro-batch of training, of a probe, of an evaluation and of scoring."""
        from trials.batching.memory.oom_guard import OomGuard

        run = OomGuard.run

        @functools.wraps(run)
        def run_and_beat(guard: OomGuard, work: Any) -> Any:
            try:
                return run(guard, work)
            finally:
                self.beat()

        OomGuard.run = run_and_beat  # type: ignore[method-assign, assignment]

    def _beat_at_progress_bars(self) -> None:
        """Covers `datasets.map`, evaluators with a loop of their own, and the like. Hidden bars count too."""
        from tqdm.std import tqdm

        update, iterate = tqdm.update, tqdm.__iter__

        @functools.wraps(update)
        def update_and_beat(bar: Any, n: Any = 1) -> Any:
            if n:
                self.beat()
            return update(bar, n)

        @functools.wraps(iterate)
        def iterate_and_beat(bar: Any) -> Iterator[Any]:
            for item in iterate(bar):
                self.beat()
                yield item

        tqdm.update, tqdm.__iter__ = update_and_beat, iterate_and_beat
