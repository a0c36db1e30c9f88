"""Runs a sweep in the process that `run_sweep` starts for it.

It takes a pickled request on standard input, and answers in a file, with a JSON object on each line.
"""

import json
import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from orchestrator.api.commands import Failed, exit_status, running, swept
from orchestrator.config.loader import PythonConfig
from orchestrator.config.uris import redact_text
from orchestrator.ledger.event_log import Ledger
from orchestrator.report.terminal import Terminal
from orchestrator.sweep.function_task import FunctionTask

RESUME = "resume=True"
NEXT_STEP = f"go on with {RESUME}"
POLL_SECONDS = 0.5


@dataclass(frozen=True)
class Request:
    source: PythonConfig
    overrides: list[str]
    resume: bool
    function: FunctionTask | None
    has_table: bool  # The caller shows one, so it needs no line for a routine event.


class _CallersTerminal(Terminal):
    """Writes plain lines, and tells the caller which ledger to follow."""

    def __init__(self, answers: int, has_table: bool) -> None:
        super().__init__(is_plain=True)
        self.shows_routine_events = not has_table
        self._answers = answers

    def answer(self, **values: Any) -> None:
        if message := values.get("message"):  # The caller raises it.
            values["message"] = redact_text(message)
        os.write(self._answers, f"{json.dumps(values)}\n".encode())

    @contextmanager
    def following(self, ledger: Ledger, sweep_id: str, address: str | None) -> Iterator[None]:
        self.answer(folder=str(ledger.path.parent))
        with super().following(ledger, sweep_id, address):
            yield


def main() -> None:
    caller, answers = map(int, sys.argv[1:])
    del sys.argv[1:]
    os.set_inheritable(answers, False)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())  # The caller's thread may have blocked some.
    threading.Thread(target=_end_with, args=(caller,), daemon=True).start()
    request: Request = pickle.load(sys.stdin.buffer)
    terminal = _CallersTerminal(answers, request.has_table)
    try:
        with (
            running(NEXT_STEP) as signals,
            swept(
                request.source, request.overrides, request.resume, terminal, signals, request.function, RESUME
            ) as summary,
        ):
            status = exit_status(summary, signals)
            terminal.answer(folder=summary["directory"], status=status, message=summary["reason"])
    except Failed as failed:
        terminal.answer(status=failed.status, message=str(failed))
    except Exception as error:
        terminal.answer(message=f"{type(error).__name__}: {error}")
        raise
    sys.exit(0)


def _end_with(caller: int) -> None:
    """Polls, because a pipe would stay open in whatever the caller has forked. It holds no lock at a fork."""
    while os.getppid() == caller:
        time.sleep(POLL_SECONDS)
    os.kill(os.getpid(), signal.SIGTERM)
