"""Writes the command's output through descriptors that libraries and users' code cannot reach."""

import contextlib
import errno
import io
import os
import sys
import time
from collections.abc import Container, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from rich.console import Console
from rich.live import Live

from orchestrator.config.uris import redact_text
from orchestrator.ledger.events import Event
from orchestrator.report.formatting import printable, trial_limit
from orchestrator.report.progress import EventLines, live_table
from trials.masking import known
from trials.masking.log import MaskedLog
from trials.masking.settings import environment_secrets

if TYPE_CHECKING:  # It imports the config's libraries, which `selftest` does without.
    from orchestrator.ledger.event_log import Ledger


class _Output(io.FileIO):
    """Drops what nobody reads. A closed pipe or a lost terminal is no reason to give up hours of training."""

    lost_on: Container[int | None]

    def write(self, data: Any) -> int:
        try:
            return super().write(data) or len(data)
        except OSError as error:
            if error.errno not in self.lost_on:
                raise
            return len(data)


def _open(descriptor: int, lost_on: Container[int | None]) -> TextIO:
    output = _Output(os.dup(descriptor), "w")
    output.lost_on = lost_on
    return io.TextIOWrapper(io.BufferedWriter(output), errors="backslashreplace", line_buffering=True)


class Terminal:
    def __init__(self, is_plain: bool = False) -> None:
        """With `is_plain`, it writes plain lines even if a variable such as FORCE_COLOR asks for more."""
        self._out, self._err = _open(1, lost_on=(errno.EPIPE, errno.EIO)), _open(2, lost_on=errno.errorcode)
        os.dup2(2, 1)  # A stray print must not spoil the JSON.
        known.use(environment_secrets(os.environ))  # A config adds its own as it is loaded.
        if not isinstance(sys.stderr, _MaskedStream):
            sys.stdout, sys.stderr = _MaskedStream(sys.stdout), _MaskedStream(sys.stderr)
        self._console = Console(
            file=self._err,
            force_terminal=False if is_plain else None,
            highlight=False,
            markup=False,
            emoji=False,
            soft_wrap=True,
        )
        self._is_live = self._console.is_terminal and not self._console.is_dumb_terminal
        self.shows_routine_events = not self._is_live

    def result(self, text: str) -> None:
        print(printable(text), file=self._out, flush=True)

    def say(self, text: str) -> None:
        text = printable(redact_text(text))
        if self._console.is_terminal:
            self._console.print(text)
        else:
            self._err.write(f"{text}\n")

    def warn(self, text: str) -> None:
        self.say(f"warning: {text}")

    @contextlib.contextmanager
    def redirected_to(self, path: Path) -> Iterator[None]:
        """Redirects descriptors 1 and 2 to a file, since Ray also writes from C++ and other processes."""
        log = MaskedLog(path, known.current())
        try:
            yield
        finally:
            log.close(self._err.fileno())

    @contextlib.contextmanager
    def following(self, ledger: "Ledger", sweep_id: str, address: str | None) -> Iterator[None]:
        """Shows the ledger's events as they are appended."""
        state, console, is_live = ledger.state, self._console, self._is_live
        lines = EventLines(state, with_routine=self.shows_routine_events)
        where = f"the Ray cluster at {address}" if address else "this machine"
        self.say(f"Sweep {sweep_id}: {trial_limit(state.config['search']['max_trials'])} on {where}")

        def show(event: Event) -> None:
            if line := lines.of(event):
                self.say(line if is_live else f"{time.strftime('%H:%M:%S')} {line}")

        live = Live(
            console=console,
            get_renderable=lambda: live_table(state, console.height) if is_live else "",
            refresh_per_second=2,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        ledger.listeners.append(show)
        with live if is_live else contextlib.nullcontext():
            yield


class _MaskedStream:
    """Masks what Python code prints, such as a warning or the traceback of an uncaught error."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(redact_text(text) if isinstance(text, str) else text)
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
