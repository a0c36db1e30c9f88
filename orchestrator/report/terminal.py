"""Writes the command's output through descriptors that libraries and users' code cannot reach."""

import contextlib
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from rich.console import Console
from rich.live import Live

from orchestrator.ledger.event_log import Ledger
from orchestrator.ledger.events import Event
from orchestrator.report.formatting import printable, trial_limit
from orchestrator.report.progress import EventLines, live_table


class Terminal:
    def __init__(self, is_plain: bool = False) -> None:
        """With `is_plain`, it writes plain lines even if a variable such as FORCE_COLOR asks for more."""
        self._out = os.fdopen(os.dup(1), "w", errors="backslashreplace")
        self._err = os.fdopen(os.dup(2), "w", errors="backslashreplace")
        os.dup2(2, 1)  # A stray print must not spoil the JSON.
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
        with contextlib.suppress(BrokenPipeError):
            print(printable(text), file=self._out, flush=True)

    def say(self, text: str) -> None:
        # A closed pipe or a lost terminal is no reason to give up hours of training.
        with contextlib.suppress(OSError):
            if self._console.is_terminal:
                self._console.print(printable(text))
            else:
                os.write(self._err.fileno(), f"{printable(text)}\n".encode(errors="backslashreplace"))

    def warn(self, text: str) -> None:
        self.say(f"warning: {text}")

    @contextlib.contextmanager
    def redirected_to(self, path: Path) -> Iterator[None]:
        """Redirects descriptors 1 and 2 to a file, since Ray also writes from C++ and other processes."""
        with path.open("a") as log:
            _point_output_at(log.fileno())
        try:
            yield
        finally:
            _point_output_at(self._err.fileno())

    @contextlib.contextmanager
    def following(self, ledger: Ledger, sweep_id: str, address: str | None) -> Iterator[None]:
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


def _point_output_at(descriptor: int) -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError):
            stream.flush()
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
