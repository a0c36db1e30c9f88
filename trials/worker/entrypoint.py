"""Runs a job inside the trial's own process."""

import contextlib
import fcntl
import math
import multiprocessing
import os
import platform
import shutil
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from pathlib import Path

from trials.masking import known
from trials.masking.log import MaskedLog
from trials.masking.messages import masked_messages
from trials.masking.settings import environment_secrets, find_secrets, known_values
from trials.records import Ended, Record, is_awaited
from trials.spec import Assignment, TrialSpec
from trials.storage import StorageFailed
from trials.training.script.isolation.environment import library_variables
from trials.worker import input_staging, private_cuda
from trials.worker.commands import Commands
from trials.worker.stalls.heartbeat import Heartbeat

_HUB_TOKEN = "HF_TOKEN"


@dataclass(frozen=True)
class Launch:
    """Hands a process its job."""

    assignment: Assignment
    needs_proof: bool = False  # The process first answers with what keeps it from using a GPU, or None.
    note: str = ""  # for the job's log


def serve(connection: Connection, interrupt_pipe: Connection, environment: Mapping[str, str]) -> None:
    os.setpgid(0, 0)
    _die_with_parent()
    multiprocessing.set_start_method(None, force=True)  # Data loaders then start as they do in a script.
    os.environ.update(environment)  # A spare's imports may start CUDA.

    import trials.worker.preload  # noqa: F401

    with contextlib.suppress(EOFError, ConnectionError):
        launch: Launch = connection.recv()
        if launch.needs_proof:
            connection.send(obstacle := private_cuda.obstacle())
            if obstacle:
                return
        os.environ.update(launch.assignment.environment)
        Heartbeat(interrupt_pipe).start()
        _take_secrets(launch.assignment.spec)
        ended = _run(launch.assignment, launch.note, connection, interrupt_pipe)
        connection.send(masked_messages(ended, known.current()))
        if launch.assignment.rank_info is not None:
            connection.recv()  # Wait, so that no other rank loses its connection.


def _run(assignment: Assignment, note: str, connection: Connection, interrupt_pipe: Connection) -> Ended:
    from trials.worker.frozen.guard import Guard

    def send(record: Record) -> None:
        record = masked_messages(guard.checked(record), known.current())
        if isinstance(record, Ended):
            log.flush()  # The head node may read it at once.
        try:
            connection.send(record)
            if is_awaited(record):
                connection.recv()
        except (EOFError, OSError):
            raise SystemExit from None
        if isinstance(record, Ended):
            raise SystemExit

    head, rank = assignment.spec.storage, assignment.rank_info.rank if assignment.rank_info else 0
    spec = input_staging.relocated(assignment.spec, rank)
    log_file = input_staging.log_file_of(assignment.spec, rank)
    node, output = platform.node(), contextlib.ExitStack()
    try:
        try:
            if not input_staging.sees(head):
                return Ended("failed", f"the node {node} cannot see the sweep's storage", "storage")
            spec.storage.receive(log_file)
            log = output.enter_context(_output_to(log_file))
            if note:
                print(note)
            guard = Guard(input_staging.with_inputs(spec, head), input_staging.node_folder(head))
            spec = guard.spec
            # A node need not see the config's folder if no code of the user's runs.
            os.chdir(spec.code_folder if Path(spec.code_folder).is_dir() else spec.directory)
            if failure := guard.failure():
                return failure
        except (OSError, StorageFailed) as error:
            return Ended("failed", f"the node {node} cannot use its files: {error}", "storage")
        ended = _run_job(replace(assignment, spec=spec), send, interrupt_pipe)
        return guard.failure() or ended
    except Exception:
        traceback.print_exc()  # The log is closed before the process reports it.
        raise
    finally:
        output.close()
        if spec.storage.bucket is not None:
            with contextlib.suppress(OSError):
                for path in filter(Path.exists, (log_file, spec.tensorboard_dir)):
                    spec.storage.send(path)
            shutil.rmtree(spec.directory, ignore_errors=True)


def _run_job(assignment: Assignment, send: Callable[[Record], None], interrupt_pipe: Connection) -> Ended:
    import torch

    from trials.training import jobs
    from trials.training.cpu.kernels import use_faster_kernels
    from trials.training.merging import merge_job
    from trials.training.smoke.job import smoke_test

    spec = assignment.spec
    if not library_variables(spec).keys() & {"OMP_NUM_THREADS", "MKL_NUM_THREADS"}:
        torch.set_num_threads(max(1, math.floor(spec.cpus)))
    use_faster_kernels(spec)
    if assignment.job == "test":
        return jobs.test(replace(spec, workers=1), send)
    if assignment.job == "merge":
        return merge_job(spec, send)
    if assignment.job == "smoke":
        return smoke_test(spec, send)
    if assignment.job == "score":
        return jobs.score(spec, send)
    commands, is_dry_run = Commands(interrupt_pipe, assignment.share), assignment.job == "dry_run"
    return jobs.train(spec, send, commands.is_interrupted, assignment.rank_info, is_dry_run, commands.share)


def _die_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    if sys.platform == "linux":  # The kernel sends the signal, since a hung job may hold the GIL.
        fcntl.fcntl(parent.sentinel, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(parent.sentinel, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(parent.sentinel, fcntl.F_SETFL, os.O_ASYNC)

    def wait() -> None:
        parent.join()
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=wait, daemon=True).start()


def _take_secrets(spec: TrialSpec) -> None:
    """Gives the job the head node's Hub token, and finds all that it must mask."""
    given = spec.secrets | find_secrets([dict(spec.settings), spec.storage.bucket])
    given |= environment_secrets(os.environ) | known_values(filter(None, [spec.hub_token]))
    known.use(known.current() | given)  # A fork of the driver knows the driver's too.
    if spec.hub_token and _HUB_TOKEN not in library_variables(spec):
        os.environ[_HUB_TOKEN] = spec.hub_token


@contextlib.contextmanager
def _output_to(path: Path) -> Iterator[MaskedLog]:
    path.parent.mkdir(parents=True, exist_ok=True)
    log = MaskedLog(path, known.current())
    sys.stdout = sys.stderr = open(2, "w", 1, "utf-8", "backslashreplace", closefd=False)  # noqa: SIM115
    try:
        yield log
    finally:
        log.close(os.open(os.devnull, os.O_WRONLY))
