"""Follows the ledger in the background, and brings MLflow up to date with it."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from orchestrator.config.schema.sections import MlflowConfig
from orchestrator.config.uris import database_file
from orchestrator.ledger.event_log import Ledger, read_events
from orchestrator.ledger.sweep_dir import SweepFolder
from orchestrator.report.command_lines import command_line
from orchestrator.tracking.connection import described, unusable_store
from orchestrator.tracking.run_updates import PARENT, RunUpdateBuilder
from orchestrator.tracking.runs import Runs
from orchestrator.tracking.store import UNSUPPORTED, Store
from trials.errors import InputError

Warn = Callable[[str], None]

PAUSE_SECONDS = 2
CONNECT_SECONDS = 5
# The last delivery continues for as long as records keep arriving, unless a signal has come.
STALL_SECONDS, HURRIED_SECONDS = 25, 6
_REFUSALS = ("UNAUTHENTICATED", "PERMISSION_DENIED", "CUSTOMER_UNAUTHORIZED", UNSUPPORTED)
_REJECTIONS = ("INVALID_PARAMETER_VALUE", "RESOURCE_DOES_NOT_EXIST", "INVALID_STATE")


class Writer:
    def __init__(
        self,
        mlflow: MlflowConfig,
        folder: SweepFolder,
        ledger: Ledger,
        warn: Warn,
        config_path: Path,
        store: Store | None = None,
        overrides: Sequence[str] = (),
    ):
        self._sync_command = command_line("sync", config_path, overrides)
        self._uri = mlflow.tracking_uri
        self._folder = folder
        self._warn = warn
        self._runs = Runs(mlflow, folder, ledger, store or Store(self._uri))
        self._updates = RunUpdateBuilder()
        self._offset = 0
        self._is_down = False
        self._is_complete = False
        self._arrived_at = 0.0
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._follow, daemon=True)

    def connect(self) -> None:
        """Refuses a store that can never work. A server that is only down must not hold up training."""
        errors: list[Exception] = []

        def attempt() -> None:
            try:
                self._runs.connect()
            except Exception as error:
                errors.append(error)

        database = database_file(self._uri)
        if database is not None and not database.exists() and os.access(database.parent, os.W_OK):
            return  # There is nothing to refuse, and the database can be created while trials run.
        thread = threading.Thread(target=attempt, daemon=True)
        thread.start()
        thread.join(None if database else CONNECT_SECONDS)
        for error in errors:
            if isinstance(error, InputError):
                raise error
            if database or isinstance(error, ImportError) or getattr(error, "error_code", None) in _REFUSALS:
                raise unusable_store(error, self._uri)

    def start(self) -> None:
        self._thread.start()

    def begin_last_round(self) -> None:
        """Starts on what is left, without waiting. The sweep must have written all its events."""
        self._closing.set()

    def finish(self, is_hurried: Callable[[], bool] = bool) -> bool:
        """Delivers what is left, and returns whether all of it has arrived."""
        began = self._arrived_at = time.monotonic()
        self.begin_last_round()
        if self._thread.ident is None:
            self.start()
        while self._thread.is_alive() and time.monotonic() - self._arrived_at < STALL_SECONDS:
            if is_hurried() and time.monotonic() - began > HURRIED_SECONDS:
                break
            self._thread.join(0.1)
        if not self._is_complete:
            advice = f"Send them with: {self._sync_command}"
            self._warn(f"some records have not reached MLflow, and wait in the ledger. {advice}")
        return self._is_complete

    def _follow(self) -> None:
        delivered = delivered_bytes(self._folder)
        while True:
            is_last_round = self._closing.is_set()
            try:
                self._deliver(skip_until=delivered)
            except Exception as error:
                if not self._is_down:
                    cause = described(error, self._uri)
                    self._warn(f"MLflow is down, so records wait in the ledger: {cause}")
                self._is_down = True
            else:
                if self._is_down:
                    self._warn("MLflow is back, and has all the records.")
                self._is_down, self._is_complete = False, is_last_round
            if is_last_round:
                return
            self._closing.wait(PAUSE_SECONDS)

    def _deliver(self, skip_until: int) -> None:
        updates = self._updates
        while True:  # Creating a run adds an event to the ledger.
            for event, self._offset in read_events(self._folder.ledger, self._offset):  # noqa: B020
                updates.take(event)
                if self._offset <= skip_until:
                    updates.pending.clear()
            if not updates.pending:
                break
            self._runs.connect()
            # The parent's summary names the other runs, so it goes last.
            for run in sorted(updates.pending, key=lambda run: run == PARENT):
                self._apply(run)
            if not self._closing.is_set():
                break
        with contextlib.suppress(OSError):  # Without this file, records are only sent twice.
            self._folder.delivered.write_text(f"{self._offset}\n")

    def _apply(self, run: str) -> None:
        try:
            self._runs.apply(run, self._updates.pending[run], self._updates.created_at)
        except Exception as error:
            # A run that MLflow rejects for good, such as a deleted one, must not hold back the others.
            owner = self._updates.state.trials[run] if run else self._updates.state
            if owner.run_id is None or getattr(error, "error_code", None) not in _REJECTIONS:
                raise
            cause = described(error, self._uri)
            self._warn(f"MLflow rejected records for the run {run or 'of the sweep'}: {cause}")
        del self._updates.pending[run]
        self._arrived_at = time.monotonic()


def delivered_bytes(folder: SweepFolder) -> int:
    try:
        delivered = int(folder.delivered.read_text())
    except (OSError, ValueError):
        return 0
    return delivered if delivered <= folder.ledger.stat().st_size else 0
