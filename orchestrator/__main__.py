import atexit
import contextlib
import os
import sys

_statuses: list[int] = []


def _skip_teardown() -> None:
    """Ends the process after every other exit handler. Unloading the libraries would take seconds."""
    for status in _statuses:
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
