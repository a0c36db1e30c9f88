"""Calls functions in another process, which may crash or hang without harm to this one."""

import multiprocessing
import os
import signal
import threading
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any, Self

import psutil

SECONDS_TO_DIE = 5
MAX_ERROR_LENGTH = 300


class ChildFailed(Exception):
    """Says that the function raised, or that its process died or ran out of time."""


class Child:
    """Starts a process that waits for calls. One that is forked must start before this one uses CUDA."""

    def __init__(self, environment: Mapping[str, str] | None = None, method: str | None = None) -> None:
        context: Any = multiprocessing.get_context(method)
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, dict(environment or {})))
        with theirs:
            self._process.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def call(self, function: Callable[..., Any], *args: Any, seconds: float | None = None) -> Any:
        self.submit(function, *args)
        return self.results([self], seconds)[0]

    def submit(self, function: Callable[..., Any], *args: Any) -> None:
        with suppress(OSError):  # `results` reports a dead process.
            self._connection.send((function, args))

    @staticmethod
    def results(children: Sequence["Child"], seconds: float | None = None) -> list[Any]:
        """Returns each child's result. The first failure is raised at once, since others may wait for it."""
        began, found = time.monotonic(), {}
        while waiting := [each for each in children if each not in found]:
            if seconds is not None and time.monotonic() - began > seconds:
                raise ChildFailed(f"it did not end within {seconds:g} s")
            # A dead process's own children may hold its pipe open, hence the polling.
            wait([each._connection for each in waiting], timeout=0.2)
            for each in waiting:
                if not each._process.is_alive() or each._connection.poll():
                    found[each] = each._receive()
        return [found[each] for each in children]

    def close(self) -> None:
        if self._process.is_alive():
            kill_tree(self._process.pid)
        self._process.join(SECONDS_TO_DIE)  # A process that is stuck in a driver may never end.
        self._connection.close()

    def _receive(self) -> Any:
        with suppress(EOFError, OSError):
            if self._connection.poll():
                error, value = self._connection.recv()
                if error:
                    raise ChildFailed(error)
                return value
        self._process.join(SECONDS_TO_DIE)
        raise ChildFailed(f"its process {how_it_ended(self._process.exitcode or 0)}")


def how_it_ended(exit_code: int) -> str:
    if exit_code < 0:
        return f"was killed by {signal.Signals(-exit_code).name}"
    return f"exited with status {exit_code}"


def kill_tree(pid: int) -> None:
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(pid)
        for each in (parent, *parent.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                each.kill()


def _serve(connection: Connection, environment: dict[str, str]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent ends it.
    threading.Thread(target=_die_with_parent, daemon=True).start()
    os.environ.update(environment)
    while connection.poll(None):
        try:
            function, args = connection.recv()
            connection.send(("", function(*args)))
        except EOFError:
            return
        except ChildFailed as error:
            connection.send((str(error), None))
        except Exception as error:
            traceback.print_exc()
            text = " ".join(str(error).split())[:MAX_ERROR_LENGTH]
            connection.send((f"{type(error).__name__}: {text}", None))


def _die_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
