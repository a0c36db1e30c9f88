"""Watches a job's process from outside, since a hang may hold the GIL."""

import contextlib
import os
import signal
import time
from multiprocessing.connection import Connection
from pathlib import Path

import psutil

from trials.worker.stalls.heartbeat import BEAT, STACK_SIGNAL

MIN_SECONDS_TO_START = 300  # Nothing beats until a new process has imported the libraries.
MIN_BYTES_A_SECOND = 10_000  # A logger's own thread writes less, and any download writes more.
MIN_SAMPLE_SECONDS, MAX_SAMPLE_SECONDS = 1, 30
MAX_TICK_SECONDS = 5
SECONDS_FOR_A_STACK, MAX_STACKS = 2.0, 9


class Silence:
    """Counts the seconds since the last sign of progress, but not those in which nobody was listening."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.seconds, self._ticked_at = 0.0, time.monotonic()

    def tick(self) -> float:
        before, self._ticked_at = self._ticked_at, time.monotonic()
        self.seconds += min(self._ticked_at - before, MAX_TICK_SECONDS)
        return self.seconds


class Watchdog:
    def __init__(self, pid: int, pipe: Connection, log_file: Path, stall_seconds: float) -> None:
        self._pid = pid
        self._pipe = pipe
        self._log_file = log_file
        self._limit = stall_seconds
        self._sample_seconds = min(max(stall_seconds / 4, MIN_SAMPLE_SECONDS), MAX_SAMPLE_SECONDS)
        self._sample: tuple[float, int] | None = None  # its time, and the bytes moved by then
        self._silence = Silence()
        self._has_begun = False

    def on_record(self) -> None:
        self._silence.reset()

    def has_progressed(self) -> bool:
        """Looks for signs of progress since the last call. Call it every second or so."""
        has_beaten = BEAT in self._read()
        self._has_begun |= has_beaten
        if has_beaten:
            self._sample = None
        if has_beaten or (self._silence.tick() > MIN_SAMPLE_SECONDS / 2 and self._moves_files()):
            self._silence.reset()
            return True
        return False

    def is_stalled(self) -> bool:
        limit = self._limit if self._has_begun else max(self._limit, MIN_SECONDS_TO_START)
        if self._silence.seconds >= limit and _is_hub_downloading(limit) and "filelock" in self.stacks():
            self._silence.reset()  # It waits for a file that another trial downloads.
        return self._silence.seconds >= limit

    def stacks(self) -> str:
        """Returns the stack of each thread, in the process and in its forks, such as data-loader workers."""
        found = []
        for process in self._with_forks()[:MAX_STACKS] if self._has_begun else []:
            with contextlib.suppress(psutil.Error):
                process.send_signal(STACK_SIGNAL)
                process.send_signal(signal.SIGCONT)  # A stopped process would not answer.
                text, seconds = b"", SECONDS_FOR_A_STACK
                while part := self._read(seconds).replace(BEAT, b""):
                    text, seconds = text + part, 0.1
                found.append(f"Process {process.pid}:\n{text.decode(errors='replace') or 'No answer.'}")
        return "\n".join(found) or "The process has no stack to give, as it has not begun its job."

    def _read(self, seconds: float = 0) -> bytes:
        with contextlib.suppress(OSError):
            if self._pipe.poll(seconds):
                return os.read(self._pipe.fileno(), 1 << 16)
        return b""

    def _moves_files(self) -> bool:
        """Sees a download, a checkpoint and a compiler's output. A loop that only prints does not count."""
        now, last = time.monotonic(), self._sample
        if last and now - last[0] < self._sample_seconds:
            return False
        moved = 0
        for process in self._processes():
            with contextlib.suppress(psutil.Error, AttributeError):  # macOS has no such counters.
                counters = process.io_counters()
                moved += counters.read_bytes + counters.write_bytes
        with contextlib.suppress(OSError):
            moved -= 2 * self._log_file.stat().st_size  # The kernel counts whole pages, and some twice.
        self._sample = now, moved
        return last is not None and moved - last[1] >= MIN_BYTES_A_SECOND * (now - last[0])

    def _processes(self) -> list[psutil.Process]:
        with contextlib.suppress(psutil.Error):
            own = psutil.Process(self._pid)
            return [own, *own.children(recursive=True)]
        return []

    def _with_forks(self) -> list[psutil.Process]:
        """Leaves out other programs, which the signal would end."""
        processes, found = self._processes(), []
        for process in processes:
            with contextlib.suppress(psutil.Error):
                found += [process] if process.cmdline() == processes[0].cmdline() else []
        return found


def _is_hub_downloading(within_seconds: float) -> bool:
    from huggingface_hub.constants import HF_HUB_CACHE

    with contextlib.suppress(OSError):
        parts = Path(HF_HUB_CACHE).glob("*/blobs/*.incomplete")
        return any(time.time() - each.stat().st_mtime < within_seconds for each in parts)
    return True  # The file has just been completed.
