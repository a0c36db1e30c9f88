"""Runs a job in a process of its own, so that no memory, child or broken device outlives a trial."""

import contextlib
import multiprocessing
import os
import re
import signal
import socket
import sys
import time
from collections.abc import Mapping
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from trials.records import Ended, Record, Working, is_awaited
from trials.spec import Assignment
from trials.training.script.isolation.environment import library_variables
from trials.worker import fork_server
from trials.worker.entrypoint import Launch, serve
from trials.worker.input_staging import log_file_of
from trials.worker.stalls.watchdog import Watchdog

SECONDS_TO_UNWIND = 3
SECONDS_BETWEEN_SIGNS = 10  # of progress, for `status`
SPARE_NOTE = "This job runs in a spare process, and not a fork"
CAN_FORK = sys.platform == "linux"


class TrialProcess:
    """Starts a process that does its imports at once, and then waits for its job.

    It is forked where the system allows, unless it is a spare. A spare's imports see `environment`.
    """

    watchdog: Watchdog  # from the job's beginning on

    def __init__(self, is_spare: bool = False, environment: Mapping[str, str] | None = None) -> None:
        self.environment = dict(environment or {})
        self._connection, theirs = multiprocessing.Pipe()
        their_pipe, self._interrupt_pipe = multiprocessing.Pipe()  # Heartbeats come back on it.
        self._process = _start(is_spare or not CAN_FORK, theirs, their_pipe, self.environment)
        self.pid: int = self._process.pid
        theirs.close()
        their_pipe.close()
        self._is_waiting = False
        self._kernel_kills = 0
        self._reported_at = time.monotonic()

    def begin(self, assignment: Assignment, note: str = "") -> None:
        self._send(Launch(assignment, note=note))

    def begin_on_gpu(self, assignment: Assignment) -> str | None:
        """Begins if the imports that it was forked from have left CUDA alone, and else returns why not."""
        self._send(Launch(assignment, needs_proof=True))
        with contextlib.suppress(EOFError, OSError):
            return self._connection.recv()
        return None

    def _send(self, launch: Launch) -> None:
        self._kernel_kills = count_kernel_kills()
        spec, rank_info = launch.assignment.spec, launch.assignment.rank_info
        log_file = log_file_of(spec, rank_info.rank if rank_info else 0)
        self.watchdog = Watchdog(self.pid, self._interrupt_pipe, log_file, spec.stall_seconds)
        with contextlib.suppress(OSError):  # A dead process is reported by `next_records`.
            self._connection.send(launch)

    def interrupt(self) -> None:
        """Asks the trial to save a checkpoint and end."""
        with contextlib.suppress(OSError), socket.socket(fileno=os.dup(self._interrupt_pipe.fileno())) as end:
            end.shutdown(socket.SHUT_WR)

    def resize(self, share: float) -> None:
        """Gives the trial another share of its GPU, from its next step on."""
        with contextlib.suppress(OSError):  # It has ended, or has been interrupted.
            self._interrupt_pipe.send(share)

    def next_records(self, timeout: float) -> list[Record]:
        """Returns the records that have arrived, up to one after which the trial waits for the next call."""
        records, now = self._receive(timeout), time.monotonic()
        if self.watchdog.has_progressed() and not records and now - self._reported_at > SECONDS_BETWEEN_SIGNS:
            records = [Working()]
        if records:
            self._reported_at = now
            self.watchdog.on_record()
        return records

    def _receive(self, timeout: float) -> list[Record]:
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

    def close(self, seconds: float = SECONDS_TO_UNWIND) -> None:
        self._connection.close()  # The trial exits when it next reports.
        self._interrupt_pipe.close()
        self._process.join(seconds)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()  # It may have had no process group of its own yet.
        self._process.join()


class Launcher:
    """Starts processes quickly: by forking, or else by starting a spare one ahead of time."""

    def __init__(self) -> None:
        self._spare: TrialProcess | None = None
        self._obstacle = None if CAN_FORK else "this system cannot fork safely"

    def launch(self, assignment: Assignment) -> TrialProcess:
        if variables := library_variables(assignment.spec):
            reason = f"its libraries must be imported with script.env's {', '.join(variables)}"
            return self._launch_spare(assignment, variables | assignment.environment, reason)
        if CAN_FORK and not assignment.spec.gpus and not assignment.environment:
            process = TrialProcess()
            process.begin(assignment)
            return process
        if self._obstacle is None:
            process = TrialProcess()
            self._obstacle = process.begin_on_gpu(assignment)
            if self._obstacle is None:
                return process
            process.close()
        return self._launch_spare(assignment, assignment.environment, self._obstacle)

    def close(self) -> None:
        if self._spare is not None:
            self._spare.close(seconds=0)  # It has no job to unwind.
            self._spare = None

    def _launch_spare(self, assignment: Assignment, environment: dict[str, str], reason: str) -> TrialProcess:
        if self._spare is not None and self._spare.environment != environment:
            self.close()  # Its imports have read other values, and may have started CUDA on another GPU.
        process = self._spare or TrialProcess(True, environment)
        process.begin(assignment, f"{SPARE_NOTE}: {reason}.")
        self._spare = TrialProcess(True, environment)
        return process


def _start(is_spare: bool, connection: Connection, pipe: Connection, environment: dict[str, str]) -> Any:
    if fork_server.ADDRESS in os.environ and not is_spare:
        with contextlib.suppress(EOFError, OSError):
            return fork_server.ForkedProcess(connection, pipe, dict(os.environ) | environment)
    context: Any = multiprocessing.get_context("spawn" if is_spare else "forkserver")
    # The preload comes last, since it ends by checking that nothing has started CUDA.
    context.set_forkserver_preload(["trials.worker.entrypoint", "ray", "trials.worker.preload"])
    process = context.Process(target=serve, args=(connection, pipe, environment))
    process.start()
    return process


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
