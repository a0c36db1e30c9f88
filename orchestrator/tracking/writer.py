"""Follows the ledger in the background and brings MLflow up to date. The ledger is its spool."""

import contextlib
import os
import shlex
import threading
import time
from collections.abc import Callable

from orchestrator.config.loader import LoadedConfig
from orchestrator.config.uris import redact_uri
from orchestrator.ledger.event_log import Ledger, read_events
from orchestrator.ledger.sweep_dir import SweepFolder
from orchestrator.tracking.connection import database_file, described
from orchestrator.tracking.run_updates import PARENT, RunUpdateBuilder
from orchestrator.tracking.runs import Runs
from trials.errors import InputError

PAUSE_SECONDS = 2
CONNECT_SECONDS = 5
# At the end it goes on for as long as records keep arriving, unless a signal says to hurry.
STALL_SECONDS, HURRIED_SECONDS = 25, 6
_REFUSALS = ("UNAUTHENTICATED", "PERMISSION_DENIED", "CUSTOMER_UNAUTHORIZED")
_REJECTIONS = ("INVALID_PARAMETER_VALUE", "RESOURCE_DOES_NOT_EXIST", "INVALID_STATE")


class Writer:
    def __init__(
        self, loaded: LoadedConfig, folder: SweepFolder, ledger: Ledger, warn: Callable[[str], None]
    ):
        self._loaded = loaded
        self._uri = loaded.config.mlflow.tracking_uri
        self._folder = folder
        self._warn = warn
        self._runs = Runs(loaded.config.mlflow, folder, ledger)
        self._translator = RunUpdateBuilder()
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
            return  # there is nothing to refuse, and making it can overlap with the trials
        is_local = database is not None
        thread = threading.Thread(target=attempt, daemon=True)
        thread.start()
        thread.join(None if is_local else CONNECT_SECONDS)
        for error in errors:
            if isinstance(error, InputError):
                raise error
            is_unusable = isinstance(error, ImportError) or type(error).__name__.startswith("Unsupported")
            if is_local or is_unusable or getattr(error, "error_code", None) in _REFUSALS:
                message = f"cannot use {redact_uri(self._uri)}: {described(error, self._uri)}"
                raise self._loaded.error("mlflow.tracking_uri", message)

    def start(self) -> None:
        self._thread.start()

    def finish(self, is_hurried: Callable[[], bool] = bool) -> bool:
        """Delivers what is left, and says whether all of it has arrived."""
        began = self._arrived_at = time.monotonic()
        self._closing.set()
        if self._thread.ident is None:
            self.start()
        while self._thread.is_alive() and time.monotonic() - self._arrived_at < STALL_SECONDS:
            if is_hurried() and time.monotonic() - began > HURRIED_SECONDS:
                break
            self._thread.join(0.1)
        if not self._is_complete:
            command = shlex.join(["python", "-m", "orchestrator", "sync", str(self._loaded.path)])
            self._warn(
                f"some records have not reached MLflow, and wait in the ledger. Send them with: {command}"
            )
        return self._is_complete

    def _follow(self) -> None:
        delivered = delivered_bytes(self._folder)
        while True:
            is_last_round = self._closing.is_set()
            try:
                self._deliver(skip_until=delivered)
            except Exception as error:
                if not self._is_down:
                    self._warn(
                        f"MLflow is down, so records wait in the ledger: {described(error, self._uri)}"
                    )
                self._is_down = True
            else:
                if self._is_down:
                    self._warn("MLflow is back, and has all the records.")
                self._is_down, self._is_complete = False, is_last_round
            if is_last_round:
                return
            self._closing.wait(PAUSE_SECONDS)

    def _deliver(self, skip_until: int) -> None:
        translator = self._translator
        while True:  # making a run adds an event
            start = self._offset
            for event, self._offset in read_events(self._folder.ledger, start):  # noqa: B020
                translator.take(event)
                if self._offset <= skip_until:
                    translator.pending.clear()
            if not translator.pending:
                break
            self._runs.connect()
            # The parent's summary names the other runs, so it goes last.
            for run in sorted(translator.pending, key=lambda run: run == PARENT):
                self._apply(run)
            if not self._closing.is_set():
                break
        with contextlib.suppress(OSError):  # without it, records are only sent again
            self._folder.delivered.write_text(f"{self._offset}\n")

    def _apply(self, run: str) -> None:
        try:
            self._runs.apply(run, self._translator.pending[run], self._translator.created_at)
        except Exception as error:
            # A run that was deleted in the UI, for one, must not hold back the others for ever.
            is_linked = (
                self._translator.state.trials[run] if run else self._translator.state
            ).run_id is not None
            if not is_linked or getattr(error, "error_code", None) not in _REJECTIONS:
                raise
            self._warn(
                f"MLflow rejected records for the run {run or 'of the sweep'}: {described(error, self._uri)}"
            )
        del self._translator.pending[run]
        self._arrived_at = time.monotonic()


def delivered_bytes(folder: SweepFolder) -> int:
    try:
        delivered = int(folder.delivered.read_text())
    except (OSError, ValueError):
        return 0
    return delivered if delivered <= folder.ledger.stat().st_size else 0
