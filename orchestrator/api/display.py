"""Shows a sweep to the caller: as a live table in Jupyter, and else as lines on `sys.stderr`."""

import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from orchestrator.api.result import Sweep
from orchestrator.ledger.event_log import read_events
from orchestrator.ledger.state import SweepState
from orchestrator.ledger.sweep_dir import SweepFolder
from orchestrator.report.notebook import live_html


class Display:
    has_table = False

    def write(self, text: str) -> None:
        # A closed or missing stream is no reason to give up hours of training.
        with suppress(BrokenPipeError, ValueError):
            if text and sys.stderr is not None:
                sys.stderr.write(text)
                sys.stderr.flush()

    def update(self, folder: Path) -> None:
        """Shows what the running sweep has added to its ledger."""

    def finish(self, sweep: Sweep) -> None:
        self.write(f"{sweep}\n")


class NotebookDisplay(Display):
    """Updates one output of the cell in place."""

    has_table = True

    def __init__(self) -> None:
        self._state, self._offset = SweepState(), 0
        self._handle: Any = None
        self._html = ""

    def update(self, folder: Path) -> None:
        before = self._offset
        for event, self._offset in read_events(SweepFolder(folder).ledger, before):
            self._state.apply(event)
        if self._offset != before:
            self._show(live_html(self._state), "The sweep is running.")

    def finish(self, sweep: Sweep) -> None:
        self._show(sweep._repr_html_(), str(sweep))

    def _show(self, html: str, text: str) -> None:
        from IPython.display import display

        bundle = {"text/html": html, "text/plain": text}
        if self._handle is None:
            self._handle = display(bundle, raw=True, display_id=True)
        elif html != self._html:
            self._handle.update(bundle, raw=True)
        self._html = html


def callers_display() -> Display:
    ipython = sys.modules.get("IPython")
    return NotebookDisplay() if ipython and hasattr(ipython.get_ipython(), "kernel") else Display()
