"""Forks the trials' processes from the driver's own imports, for embedded Ray.

Each Ray actor would otherwise import the libraries again, which takes longer than a small trial.
"""

import contextlib
import functools
import gc
import multiprocessing
import os
import signal
import socket
import struct
import sys
import uuid
from collections.abc import Iterator
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from multiprocessing.reduction import recv_handle, send_handle
from typing import Any

from trials.worker import private_cuda
from trials.worker.entrypoint import serve

ADDRESS = "TRIALS_FORK_SERVER"  # in the environment, which only embedded Ray passes on
_USUAL_GC_THRESHOLD = 700


def new_address() -> str:
    return f"trials-{uuid.uuid4().hex}"


@contextlib.contextmanager
def opened(address: str | None = None) -> Iterator[None]:
    """Runs the server. Enter it before any lock, thread or import of user code, which a fork inherits."""
    import trials.worker.preload  # noqa: F401

    if sys.platform != "linux":
        yield
        return
    private_cuda.check_imports()  # More may have run since the preload.
    name = address or new_address()
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"\0{name}")
        listener.listen()
        process = multiprocessing.get_context("fork").Process(target=_serve, args=(listener,))
        process.start()
    os.environ[ADDRESS] = name
    try:
        yield
    finally:
        del os.environ[ADDRESS]
        process.kill()
        process.join()


class ForkedProcess:
    """Controls a trial's process in the fork server, with the methods of a `multiprocessing.Process`."""

    def __init__(
        self, connection: Connection, interrupt_pipe: Connection, environment: dict[str, str]
    ) -> None:
        """Raises OSError or EOFError if the fork server has died."""
        with socket.socket(socket.AF_UNIX) as client:
            client.connect(f"\0{os.environ[ADDRESS]}")
            if _peer(client)[1] != os.getuid():
                raise PermissionError
            self._control = Connection(client.detach())
        self._control.send(environment)
        for end in (connection, interrupt_pipe):
            send_handle(self._control, end.fileno(), None)
        self.pid: int = self._control.recv()
        self.exitcode: int | None = None

    def join(self, timeout: float | None = None) -> None:
        if self.exitcode is None and self._control.poll(timeout):
            try:
                self.exitcode = self._control.recv()
            except (EOFError, OSError):  # The server has died, and its trials with it.
                self.exitcode = -signal.SIGKILL
            self._control.close()

    def is_alive(self) -> bool:
        self.join(0)
        return self.exitcode is None

    def kill(self) -> None:
        if self.is_alive():
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)


def _serve(listener: socket.socket) -> None:
    os.setsid()  # Ctrl-C is for the driver.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    gc.set_threshold(_USUAL_GC_THRESHOLD)
    _thread_pools()  # It searches every loaded library, which the forks need not repeat.
    driver = multiprocessing.parent_process()
    assert driver is not None
    trials: dict[Connection, BaseProcess] = {}
    while True:
        # A trial's sentinel stays open in its data-loader workers, hence the timeout.
        sentinels = [each.sentinel for each in trials.values()]
        ready = wait([driver.sentinel, listener, *trials, *sentinels], timeout=1)
        if driver.sentinel in ready:
            os._exit(0)  # The trials see that their parent is gone, and end too.
        for control, process in list(trials.items()):
            if control in ready or process.sentinel in ready or not process.is_alive():
                _reap(trials.pop(control), control, has_lost_its_actor=control in ready)
        if listener in ready:
            with contextlib.suppress(EOFError, OSError):
                _accept(listener, trials)


def _accept(listener: socket.socket, trials: dict[Connection, BaseProcess]) -> None:
    with listener.accept()[0] as client:
        actor, user = _peer(client)
        if user != os.getuid():
            return
        control = Connection(client.detach())
    environment = control.recv()
    with Connection(recv_handle(control)) as connection, Connection(recv_handle(control)) as interrupt_pipe:
        process = multiprocessing.get_context("fork").Process(
            target=_begin,
            name=f"trial of {actor}",
            args=([listener, control, *trials], environment, connection, interrupt_pipe),
        )
        process.start()
    trials[control] = process
    control.send(process.pid)


def _reap(process: BaseProcess, control: Connection, has_lost_its_actor: bool) -> None:
    assert process.pid is not None
    if not has_lost_its_actor:
        process.join(1)  # It closes its sentinel just before it exits.
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    process.kill()
    process.join()
    with control, contextlib.suppress(OSError):
        control.send(process.exitcode)


def _begin(
    inherited: list[Any], environment: dict[str, str], connection: Connection, interrupt_pipe: Connection
) -> None:
    for each in inherited:
        each.close()
    # Ray sets it to the trial's CPUs, but the libraries have read the driver's.
    if (threads := environment.get("OMP_NUM_THREADS", "")).isdecimal():
        _thread_pools().limit(limits=int(threads))
    serve(connection, interrupt_pipe, environment)


@functools.cache
def _thread_pools() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


def _peer(end: socket.socket) -> tuple[int, int]:
    """Returns the ids of the process and the user at the other end."""
    return struct.unpack("iII", end.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[:2]
