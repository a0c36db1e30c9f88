"""Ends a command's process without unloading the libraries."""

import atexit
import contextlib
import gc
import io
import os
import sys
from collections.abc import Callable

_statuses: list[int] = []


def _close_written_files() -> None:
    """Does the part of the teardown that a user's module may rely on, from the outermost layer inwards."""
    objects = gc.get_objects()  # The libraries' were frozen before any code of the user's ran.
    kinds = {kind for kind in set(map(type, objects)) if issubclass(kind, io.IOBase)}
    files = [each for each in objects if type(each) in kinds and not isinstance(each, io.RawIOBase)]
    files.sort(key=lambda each: (not isinstance(each, io.TextIOBase), type(each).__module__ == "_io"))
    for file in files:
        with contextlib.suppress(Exception):
            if file.writable() and file.fileno() > 2:
                file.close()


def _skip_teardown() -> None:
    """Ends the process after every other exit handler. Unloading the libraries would take seconds."""
    for status in _statuses:
        _close_written_files()
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError):
                stream.flush()
        os._exit(status)


def run_and_exit(main: Callable[[], object]) -> None:
    """Runs a program that ends with SystemExit. Call it before any library is imported."""
    atexit.register(_skip_teardown)  # The first to be registered is the last to run.
    try:
        main()
    except SystemExit as ended:
        if isinstance(ended.code, int):
            _statuses.append(ended.code)
        raise
