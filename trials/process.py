"""Runs a job in a process of its own, so that no memory, child or broken device outlives a trial."""

import contextlib
import gc
import math
import multiprocessing
import os
import signal
import sys
import threading
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Literal

from trials.records import Ended, Evaluated, Record
from trials.spec import TrialSpec

Job = Literal["train", "test"]
SECONDS_TO_UNWIND = 3


class TrialProcess:
    def __init__(self, job: Job, spec: TrialSpec) -> None:
        # A fork server imports the libraries once for all trials. CUDA does not survive a fork.
        can_fork = spec.gpus == 0 and sys.platform == "linux"
        context = (
            multiprocessing.get_context("forkserver") if can_fork else multiprocessing.get_context("spawn")
        )
        context.set_forkserver_preload(["trials.running.jobs", "sklearn.metrics"])
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(job, spec, theirs))
        self._process.start()
        theirs.close()
        self._is_waiting = False

    def next_records(self, timeout: float) -> list[Record]:
        """What has arrived, up to an evaluation. The trial waits there until it is asked again."""
        records: list[Record] = []
        try:
            if self._is_waiting:
                self._is_waiting = False
                self._connection.send(None)
            while self._connection.poll(0 if records else timeout):
                records.append(self._connection.recv())
                if isinstance(records[-1], Evaluated | Ended):
                    self._is_waiting = isinstance(records[-1], Evaluated)
                    return records
            # Its data-loader workers hold the pipe open after it has died.
            if not records and not self._process.is_alive() and not self._connection.poll():
                raise EOFError
        except (EOFError, OSError):
            records.append(Ended("failed", self._cause_of_death()))
        return records

    def close(self) -> None:
        self._connection.close()  # the trial unwinds when it next reports
        self._process.join(SECONDS_TO_UNWIND)
        assert self._process.pid is not None
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()  # in case it had no group of its own yet
        self._process.join()

    def _cause_of_death(self) -> str:
        self._process.join(SECONDS_TO_UNWIND)
        code = self._process.exitcode or 0
        if code >= 0:
            return f"the trial's process exited with status {code} before it had finished"
        hint = ", as happens when the host runs out of memory" if code == -signal.SIGKILL else ""
        return f"the trial's process was killed by {signal.Signals(-code).name}{hint}"


def _serve(job: Job, spec: TrialSpec, connection: Connection) -> None:
    os.setpgid(0, 0)
    threading.Thread(target=_die_with_parent, daemon=True).start()
    _write_output_to(spec.log_file)
    os.chdir(spec.code_folder)
    multiprocessing.set_start_method(None, force=True)  # data loaders start as they do in a script

    import datasets
    import torch
    import transformers

    from trials.running import jobs

    datasets.disable_progress_bars()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(max(1, math.floor(spec.cpus)))
    gc.freeze()  # every OOM collects garbage, and need not walk the libraries

    def send(record: Record) -> None:
        try:
            connection.send(record)
            if isinstance(record, Evaluated):
                connection.recv()
        except (EOFError, OSError):
            raise SystemExit from None

    send(getattr(jobs, job)(spec, send))


def _die_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os.killpg(0, signal.SIGKILL)


def _write_output_to(path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    sys.stdout = sys.stderr = log = path.open("a", buffering=1, encoding="utf-8")
    for descriptor in (1, 2):
        os.dup2(log.fileno(), descriptor)
