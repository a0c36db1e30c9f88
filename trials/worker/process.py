"""Runs a job in a process of its own, so that no memory, child or broken device outlives a trial."""

import contextlib
import multiprocessing
import os
import re
import signal
import sys
from importlib.metadata import version
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from trials.records import Ended, Record, is_awaited
from trials.spec import Assignment
from trials.worker import fork_server
from trials.worker.entrypoint import serve

SECONDS_TO_UNWIND = 3


class TrialProcess:
    """Starts a process that does its imports at once, and then waits for its job."""

    def __init__(self, uses_gpu: bool) -> None:
        self._connection, theirs = multiprocessing.Pipe()
        their_pipe, self._interrupt_pipe = multiprocessing.Pipe(duplex=False)
        self._process = _start(uses_gpu, theirs, their_pipe)
        self.pid: int = self._process.pid
        theirs.close()
        their_pipe.close()
        self._is_waiting = False
        self._kernel_kills = 0

    def begin(self, assignment: Assignment) -> None:
        self._kernel_kills = count_kernel_kills()
        with contextlib.suppress(OSError):  # A dead process is reported by `next_records`.
            self._connection.send(assignment)

    def interrupt(self) -> None:
        """Asks the trial to save a checkpoint and end."""
        self._interrupt_pipe.close()

    def resize(self, share: float) -> None:
        """Gives the trial another share of its GPU, from its next step on."""
        with contextlib.suppress(OSError):  # It has ended, or has been interrupted.
            self._interrupt_pipe.send(share)

    def next_records(self, timeout: float) -> list[Record]:
        """Returns the records that have arrived, up to one after which the trial waits for the next call."""
        records: list[Record] = []
        try:
            if self._is_waiting:
                self._is_waiting = False
                self._connection.send(None)
            while self._connection.poll(0 if records else timeout):
                records.append(self._connection.recv())
                self._is_waiting = is_awaited(records[-1])
                if self._is_waiting or isinstance(records[-1], Ended):
                    return records
            # Its data-loader workers hold the pipe open after it has died.
            if not records and not self._process.is_alive() and not self._connection.poll():
                raise EOFError
        except (EOFError, OSError):
            self._process.join(SECONDS_TO_UNWIND)
            kernel_has_killed = count_kernel_kills() > self._kernel_kills
            records.append(outcome_of_exit(self._process.exitcode or 0, kernel_has_killed))
        return records

    def close(self) -> None:
        self._connection.close()  # The trial exits when it next reports.
        self._interrupt_pipe.close()
        self._process.join(SECONDS_TO_UNWIND)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()  # It may have had no process group of its own yet.
        self._process.join()


class Launcher:
    """Starts processes quickly: by forking, or else by starting a spare one ahead of time."""

    def __init__(self) -> None:
        self._spare: TrialProcess | None = None

    def launch(self, assignment: Assignment) -> TrialProcess:
        uses_gpu = assignment.spec.gpus > 0
        if not assignment.environment.items() <= os.environ.items():
            self.close()  # The spare's imports may have started CUDA on another GPU.
            os.environ.update(assignment.environment)
        process = self._spare or TrialProcess(uses_gpu)
        process.begin(assignment)
        self._spare = None if can_fork(uses_gpu) else TrialProcess(uses_gpu)
        return process

    def close(self) -> None:
        if self._spare is not None:
            self._spare.close()
            self._spare = None


def _start(uses_gpu: bool, connection: Connection, interrupt_pipe: Connection) -> Any:
    if fork_server.ADDRESS in os.environ and can_fork(uses_gpu):
        with contextlib.suppress(EOFError, OSError):
            return fork_server.ForkedProcess(connection, interrupt_pipe)
    context: Any = multiprocessing.get_context("forkserver" if can_fork(uses_gpu) else "spawn")
    context.set_forkserver_preload(["trials.worker.preload", "trials.worker.entrypoint", "ray"])
    process = context.Process(target=serve, args=(connection, interrupt_pipe))
    process.start()
    return process


def can_fork(uses_gpu: bool) -> bool:
    """Returns whether forking is safe. The imports may start CUDA, which does not survive a fork."""
    return sys.platform == "linux" and (not uses_gpu or version("torch").endswith("+cpu"))


def outcome_of_exit(exit_code: int, kernel_has_killed: bool) -> Ended:
    if exit_code >= 0:
        return Ended("failed", f"the trial's process exited with status {exit_code} before it had finished")
    if exit_code == -signal.SIGKILL and kernel_has_killed:
        return Ended("failed", "the kernel killed the trial's process for lack of host memory", "memory")
    return Ended("failed", f"the trial's process was killed by {signal.Signals(-exit_code).name}", "crash")


def count_kernel_kills() -> int:
    """Counts the processes that the kernel has killed for memory, to tell such a kill from `kill -9`."""
    try:
        counted = re.search(r"^oom_kill (\d+)", Path("/proc/vmstat").read_text(), re.MULTILINE)
    except OSError:
        return 0
    return int(counted[1]) if counted else 0
