"""Shows how far a job is: a bar on a terminal, and a line now and then in a log."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich import progress as bars
from rich.console import Console

from orchestrator.report.terminal import Terminal

SECONDS_BETWEEN_LINES = 10


@contextmanager
def progress(terminal: Terminal, done: int, total: int) -> Iterator[Callable[[int], None]]:
    """Yields a function that takes the number of rows done."""
    with os.fdopen(os.dup(2), "w") as stream:  # Standard error itself is redirected while Ray runs.
        console = Console(file=stream)
        if not console.is_terminal or console.is_dumb_terminal:
            yield _Lines(terminal, total)
            return
        columns = bars.BarColumn(), bars.MofNCompleteColumn(), "rows", bars.TimeRemainingColumn()
        with bars.Progress(
            *columns,
            console=console,
            transient=True,
            refresh_per_second=2,
            speed_estimate_period=600,
            redirect_stdout=False,
            redirect_stderr=False,
        ) as bar:
            task = bar.add_task("", total=total, completed=done)
            yield lambda done: bar.update(task, completed=done)


class _Lines:
    def __init__(self, terminal: Terminal, total: int) -> None:
        self._terminal = terminal
        self._total = total
        self._first: tuple[float, int] | None = None
        self._last_shown = 0.0

    def __call__(self, done: int) -> None:
        now, line = time.monotonic(), f"{time.strftime('%H:%M:%S')} {done:,} of {self._total:,} rows"
        if self._first is None:  # The rate leaves out the loading of the model.
            self._first = now, done
        elif now - self._last_shown < SECONDS_BETWEEN_LINES:
            return
        else:
            rate = (done - self._first[1]) / (now - self._first[0])
            line += f", {rate:,.1f} a second, {timedelta(seconds=round((self._total - done) / rate))} left"
        self._last_shown = now
        self._terminal.say(line)
