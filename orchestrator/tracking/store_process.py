"""Runs a `Store` in a process of its own, so that MLflow's imports and calls never hold up the driver."""

import contextlib
import functools
import gc
import multiprocessing
import os
import signal
import threading
from multiprocessing.connection import Connection
from typing import Any, cast

from orchestrator.config.uris import database_file
from orchestrator.signals import STOP_SIGNALS
from orchestrator.tracking.connection import import_mlflow
from orchestrator.tracking.database import blank_database
from orchestrator.tracking.failures.causes import StoreError, diagnosed
from orchestrator.tracking.store import Store

_NICENESS = 5  # The first trial waits for the driver's imports, and nothing waits for these.


class StoreProcess:
    """Forks at once, so make it before any thread. It writes nothing until its `store` is used."""

    def __init__(self, uri: str) -> None:
        self.uri = uri
        self._connection, theirs = multiprocessing.Pipe()
        self._lock = threading.Lock()
        self._process = multiprocessing.get_context("fork").Process(
            target=_serve, args=(theirs, uri), daemon=True
        )
        # They stay blocked in the fork, which must deliver the last records of an interrupted sweep.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            self._process.start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        theirs.close()

    def store(self) -> Store:
        return cast(Store, _Proxy(self))

    def call(self, method: str, *arguments: Any) -> Any:
        """Raises EOFError or OSError if the process has died."""
        with self._lock:
            # The user's code may have set credentials since the fork.
            self._connection.send((method, arguments, dict(os.environ)))
            answer = self._connection.recv()
        if isinstance(answer, StoreError):
            raise answer
        return answer

    def is_alive(self) -> bool:
        return self._process.is_alive()

    def close(self) -> None:
        self._process.kill()
        self._process.join()


class _Proxy:
    """Stands for the process's `Store`. If the process dies, a `Store` in this one takes over."""

    def __init__(self, process: StoreProcess) -> None:
        self._process = process
        self._own = Store(process.uri)

    def __getattr__(self, method: str) -> Any:
        return functools.partial(self._call, method)

    def _call(self, method: str, *arguments: Any) -> Any:
        if not self._process.is_alive():
            return getattr(self._own, method)(*arguments)
        try:
            return self._process.call(method, *arguments)
        except (EOFError, OSError):  # The call may have been made, so it is the caller's to repeat.
            raise StoreError("the process that talks to it has died", is_transient=True) from None


def _serve(connection: Connection, uri: str) -> None:
    os.nice(_NICENESS)
    threading.Thread(target=_die_with_driver, daemon=True).start()
    for descriptor in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    gc.disable()
    with contextlib.suppress(Exception):  # A call meets the error again, and reports it.
        import_mlflow()
        if (database := database_file(uri)) is not None and not database.exists():
            blank_database()
    gc.freeze()
    gc.enable()
    store, seen = Store(uri), dict(os.environ)
    while True:
        method, arguments, environment = connection.recv()
        os.environ.update(environment.items() - seen.items())
        seen = environment
        with contextlib.suppress(OSError):  # The driver leaves a submitted job's folder, as Ray deletes it.
            os.chdir(f"/proc/{os.getppid()}/cwd")
        try:
            answer = getattr(store, method)(*arguments)
        except Exception as error:
            answer = diagnosed(error)
        connection.send(answer)


def _die_with_driver() -> None:
    driver = multiprocessing.parent_process()
    assert driver is not None
    driver.join()
    os._exit(0)
