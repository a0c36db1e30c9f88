"""Sends a process's output to a log without its secrets."""

import contextlib
import json
import os
import subprocess
import sys
from multiprocessing.connection import wait
from pathlib import Path

from trials.masking.known import Secrets
from trials.masking.log_filter import FLUSH

FLUSH_SECONDS = 5
EXIT_SECONDS = 0.2
_PROGRAM = "import sys; sys.path.append(sys.argv[1]); from trials.masking.log_filter import main; main()"


class MaskedLog:
    """Points descriptors 1 and 2 at a filter that appends to a file, so that C code and children are covered.

    The filter is a process in a session of its own. It outlives a crash or a kill of this process's group,
    writes what is left in the pipe, and ends when the last writer has gone.
    """

    def __init__(self, path: Path, secrets: Secrets) -> None:
        with path.open("ab") as file:
            self._filter = subprocess.Popen(
                [sys.executable, "-S", "-P", "-c", _PROGRAM, str(Path(__file__).parents[2])],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=file,
                stderr=subprocess.PIPE,
                start_new_session=True,
            )
        assert self._filter.stdin and self._filter.stderr
        self._pipe, self._answers = self._filter.stdin, self._filter.stderr
        with open(self._pipe.fileno(), "w", closefd=False) as first_line:
            print(json.dumps([list(secrets.texts), list(secrets.public)]), file=first_line)
        _point_output_at(self._pipe.fileno())

    def flush(self) -> None:
        """Returns once the file has all that was written so far."""
        _flush_streams()
        with contextlib.suppress(OSError):
            self._pipe.write(FLUSH)
            if wait([self._answers.fileno()], FLUSH_SECONDS):
                self._answers.read(1)

    def close(self, descriptor: int) -> None:
        """Sends later output to `descriptor`. Children that still run keep writing to the log."""
        self.flush()
        _point_output_at(descriptor)
        self._pipe.close()
        self._answers.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._filter.wait(EXIT_SECONDS)


def _flush_streams() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()


def _point_output_at(descriptor: int) -> None:
    _flush_streams()
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
