import atexit
import contextlib
import gc
import io
import os
import sys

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


if __name__ == "__main__":
    atexit.register(_skip_teardown)  # The first to be registered is the last to run.
    from orchestrator.cli.app import app

    try:
        app(prog_name="python -m orchestrator")
    except SystemExit as ended:
        if isinstance(ended.code, int):
            _statuses.append(ended.code)
        raise
