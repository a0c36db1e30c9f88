"""Starts and follows a sweep's own process.

The driver redirects streams, takes signals, sets variables, connects to Ray and forks. None of that may
happen to the caller, and a fork of a caller that has started CUDA could not train.
"""

import json
import os
import pickle
import signal
import subprocess
import sys
import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

from orchestrator.api.child import Request
from orchestrator.api.display import Display
from orchestrator.api.errors import ConfigError
from orchestrator.own_packages import own_first

POLL_SECONDS = 0.25
_INSIDE_A_SWEEP = "ORCHESTRATOR_INSIDE_A_SWEEP"
# Unlike multiprocessing, this never runs the caller's `__main__` again.
_PROGRAM = (
    "import pkgutil, orchestrator.teardown as teardown; "
    "teardown.run_and_exit(lambda: pkgutil.resolve_name('orchestrator.api.child:main')())"
)


@dataclass
class Answer:
    """Holds what the process has said so far."""

    folder: str | None = None
    status: int | None = None  # as the `sweep` command would exit, unless the process has crashed
    message: str | None = None


class SweepProcess:
    """Talks to the process through unnamed files, so that it never waits for a slow or dead caller."""

    def __init__(self, display: Display) -> None:
        self.answer = Answer()
        self._display = display

    def run(self, request: Request) -> None:
        """Returns when the process has ended. An exception in this thread first ends it in order."""
        if _INSIDE_A_SWEEP in os.environ:
            raise ConfigError('a sweep\'s own code calls run_sweep. Put that under if __name__ == "__main__"')
        with ExitStack() as stack:
            given, output, answers = (stack.enter_context(TemporaryFile()) for _ in range(3))
            self._output, self._answers = _Tail(output), _Tail(answers)
            pickle.dump(request, given)
            given.seek(0)
            process = subprocess.Popen(
                [sys.executable, "-P", "-c", _PROGRAM, str(os.getpid()), str(answers.fileno())],
                stdin=given,
                stdout=output,
                stderr=output,
                pass_fds=[answers.fileno()],
                env=os.environ | {"PYTHONPATH": _import_path(), _INSIDE_A_SWEEP: "1"},
                start_new_session=True,  # It gets one signal, from here, and outlives a kill of this group.
            )
            try:
                while process.poll() is None:
                    self._relay()
                    time.sleep(POLL_SECONDS)
            except BaseException as error:
                process.send_signal(signal.SIGINT if isinstance(error, KeyboardInterrupt) else signal.SIGTERM)
                self._display.write("Stopping the sweep. Interrupt again to skip its last checkpoints.\n")
                process.wait()
                raise
            finally:
                process.kill()
                process.wait()
                self._relay(is_last=True)
        if self.answer.status is None and self.answer.message is None:
            code = process.returncode
            how = f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
            self.answer.message = f"the sweep's process {how}"

    def _relay(self, is_last: bool = False) -> None:
        for line in self._answers.lines().splitlines():
            vars(self.answer).update(json.loads(line))
        self._display.write(self._output.lines(is_last))
        if self.answer.folder and not is_last:
            self._display.update(Path(self.answer.folder))


class _Tail:
    def __init__(self, file: IO[bytes]) -> None:
        self._descriptor = file.fileno()
        self._offset = 0

    def lines(self, with_rest: bool = False) -> str:
        """Returns the whole lines that are new, and leaves the file's position to the writer."""
        size = max(0, os.fstat(self._descriptor).st_size - self._offset)
        new = os.pread(self._descriptor, size, self._offset)
        new = new if with_rest else new[: new.rfind(b"\n") + 1]
        self._offset += len(new)
        return new.decode(errors="backslashreplace")


def _import_path() -> str:
    """Returns the caller's `sys.path`, as a variable, since Ray's workers and spare processes need it too."""
    entries = [*(each for each in sys.path if isinstance(each, str)), str(Path(__file__).parents[2])]
    return os.pathsep.join(dict.fromkeys(str(Path(each).resolve()) for each in own_first(entries)))
