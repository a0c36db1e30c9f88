"""Follows the ledger in the background, and brings MLflow up to date with it."""

import contextlib
import functools
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Literal

from orchestrator.config.schema.sections import MlflowConfig
from orchestrator.config.uris import database_file, redact_uri
from orchestrator.ledger.event_log import Ledger, read_events
from orchestrator.ledger.sweep_dir import SweepFolder
from orchestrator.report.command_lines import command_line
from orchestrator.tracking.connection import described, unusable_store, with_fix
from orchestrator.tracking.database.relocation import ARTIFACTS
from orchestrator.tracking.failures.causes import BUSY, StoreError, diagnosed
from orchestrator.tracking.failures.retries import retried, waits, within
from orchestrator.tracking.run_updates import PARENT, RunChange, RunUpdateBuilder
from orchestrator.tracking.runs import FilesRefused, Runs
from orchestrator.tracking.store import Store
from orchestrator.tracking.write_check import RETRY_SECONDS, FilesDown, WriteCheck
from trials.errors import InputError

Warn = Callable[[str], None]
Outcome = Literal["delivered", "incomplete", "down"]

PAUSE_SECONDS = 2
# A server that has answered within the first is not down, and gets the second for a run and a file.
CONNECT_SECONDS, CHECK_SECONDS = 5, 15
FILES_SECONDS = 30  # A server that cannot store a file for this long is taken to be set up wrongly.
# The last delivery continues for as long as records keep arriving, unless a signal has come.
STALL_SECONDS, HURRIED_SECONDS = 25, 6
PATIENCE_SECONDS = 15.0  # The last delivery is tried again until it has failed for this long.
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
        patience: float | None = None,
    ):
        self._uri = mlflow.tracking_uri
        self._sync_command = command_line("sync", config_path, _naming_the_store(self._uri, overrides))
        self._folder = folder
        self._warn = warn
        self._store = store or Store(self._uri)
        self._runs = Runs(mlflow, folder, ledger, self._store)
        self._check = WriteCheck(self._store, self._uri)
        self._patience = patience or PATIENCE_SECONDS
        self._updates = RunUpdateBuilder()
        self._offset = self._delivered = 0
        self._trouble: str | None = None  # what the last warning said of MLflow, until it works again
        self._pauses: Iterator[float] | None = None  # since the first failure after the last arrival
        self._is_complete = False
        self._arrived_at = 0.0
        self._closing, self._hurrying = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._follow, daemon=True)
        self._error: Exception | None = None  # of the last delivery
        self._has_rejections = False

    def connect(self) -> None:
        """Refuses a store that can never work. A server that is only down must not hold up training."""
        if (database := database_file(self._uri)) and _is_new(database):
            return  # There is nothing to refuse, and the database can be created while trials run.

        def answered(call: Callable[[], object], seconds: float) -> None:
            again = functools.partial(retried, call, RETRY_SECONDS, lambda failure: bool(failure.status))
            within(None if database else seconds, again)

        try:
            self._store.load()
            answered(self._runs.connect, CONNECT_SECONDS)
            check = functools.partial(self._check.run, self._runs.connect())
            try:
                answered(check, CHECK_SECONDS)
            except FilesDown:
                self._warn(f"MLflow takes runs, but no files. Trying again for {FILES_SECONDS:g} seconds")
                answered(lambda: check(FILES_SECONDS), CHECK_SECONDS + FILES_SECONDS)
        except InputError:
            raise
        except Exception as error:
            is_locked = "database is locked" in str(error)
            if not diagnosed(error).is_transient or (database and not is_locked):
                raise unusable_store(error, self._uri) from None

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
        limit = max(STALL_SECONDS, self._patience)
        while self._thread.is_alive() and time.monotonic() - self._arrived_at < limit:
            if is_hurried():
                self._hurrying.set()
                if time.monotonic() - began > HURRIED_SECONDS:
                    break
            self._thread.join(0.1)
        self._hurrying.set()
        if not self._is_complete:
            advice = f"Send them with: {self._sync_command}"
            self._warn(f"some records have not reached MLflow, and wait in the ledger. {advice}")
        return self._is_complete

    def outcome(self) -> Outcome:
        """Says how `finish` has ended. Raises InputError if a setting is at fault."""
        if self._is_complete:
            return "incomplete" if self._has_rejections else "delivered"
        if isinstance(self._error, InputError):
            raise self._error
        if isinstance(self._error, FilesRefused):
            return "incomplete"
        if self._error is None or (failure := diagnosed(self._error)).is_transient:
            return "down"
        if failure.is_about_a_setting:
            raise unusable_store(failure, self._uri)
        return "incomplete"

    def _follow(self) -> None:
        with _turn(self._folder.path):
            self._delivered = delivered_bytes(self._folder)
            while not self._closing.is_set():
                self._try_to_deliver()
                self._closing.wait(PAUSE_SECONDS)
            while not self._try_to_deliver():
                assert self._error and self._pauses
                wait = next(self._pauses, None)
                if wait is None or not diagnosed(self._error).is_transient or self._hurrying.is_set():
                    return
                self._hurrying.wait(wait)
            self._is_complete = True

    def _try_to_deliver(self) -> bool:
        try:
            self._deliver()
        except Exception as error:
            self._error = error
            self._pauses = self._pauses or waits(time.monotonic() + self._patience)
            self._report(diagnosed(error))
            return False
        if self._trouble:
            self._warn("MLflow is back, and has all the records.")
        self._error = self._trouble = self._pauses = None
        return True

    def _report(self, failure: StoreError) -> None:
        if isinstance(failure, FilesRefused):
            trouble = text = str(failure)
        else:
            trouble = "is busy" if failure.status == BUSY else "is down" if failure.is_transient else "fails"
            text = f"MLflow {trouble}, so records wait in the ledger: {with_fix(failure, self._uri)}"
        if trouble != self._trouble:
            self._warn(text)
        self._trouble = trouble

    def _deliver(self) -> None:
        while True:  # Creating a run adds an event to the ledger.
            updates = self._updates
            for event, self._offset in read_events(self._folder.ledger, self._offset):  # noqa: B020
                updates.take(event)
                if self._offset <= self._delivered:
                    updates.pending.clear()
            if not updates.pending:
                break
            self._check.clean_up(self._runs.connect())
            if self._runs.leave_the_original(updates.created_at):
                self._updates, self._offset, self._delivered = RunUpdateBuilder(), 0, 0
                continue
            # The parent's summary names the other runs, so it goes last.
            for run in sorted(updates.pending, key=lambda run: run == PARENT):
                self._apply(run)
            if not self._closing.is_set():
                break
        with contextlib.suppress(OSError):  # Without this file, records are only sent twice.
            self._folder.delivered.write_text(f"{self._offset}\n")

    def _apply(self, run: str) -> None:
        change = self._updates.pending[run]
        try:
            self._runs.apply(run, change, self._updates.created_at)
        except FilesRefused as error:
            if change.status != "RUNNING":
                self._updates.pending[run] = RunChange(status=change.status, time=change.time)
                raise
            self._warn(str(error))  # The sweep's end sends them again.
        except Exception as error:
            # A run that MLflow rejects for good, such as a deleted one, must not hold back the others.
            owner = self._updates.state.trials[run] if run else self._updates.state
            if owner.run_id is None or getattr(error, "error_code", None) not in _REJECTIONS:
                raise
            cause, self._has_rejections = described(error, self._uri), True
            self._warn(f"MLflow rejected records for the run {run or 'of the sweep'}: {cause}")
        del self._updates.pending[run]
        self._arrived_at, self._pauses = time.monotonic(), None


@functools.cache
def _turn(folder: Path) -> threading.Lock:
    """A writer that was given up may still be in a call that creates a run, so the next one waits for it."""
    return threading.Lock()


def _is_new(database: Path) -> bool:
    is_used = database.exists() or database.with_name(ARTIFACTS).exists()
    return not is_used and os.access(database.parent, os.W_OK)


def _naming_the_store(uri: str, overrides: Sequence[str]) -> list[str]:
    """The shell in which `sync` is run may lack the job's variable, and would then choose another store."""
    is_needed = os.environ.get("MLFLOW_TRACKING_URI") == uri == redact_uri(uri)
    return list(dict.fromkeys([*overrides, *([f"mlflow.tracking_uri={uri}"] if is_needed else [])]))


def delivered_bytes(folder: SweepFolder) -> int:
    try:
        delivered = int(folder.delivered.read_text())
    except (OSError, ValueError):
        return 0
    return delivered if delivered <= folder.ledger.stat().st_size else 0
