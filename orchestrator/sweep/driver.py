"""Runs one sweep from its checks to its summary."""

import contextlib
import shutil
from collections.abc import Sequence
from typing import Any

from orchestrator.cluster.artifacts import ArtifactStore
from orchestrator.cluster.session import ClusterSession, open_session
from orchestrator.cluster.tune_backend import run_attempts
from orchestrator.config.loader import LoadedConfig
from orchestrator.config.schema.search_space import Params
from orchestrator.ledger.event_log import Ledger
from orchestrator.ledger.events import SweepStarted
from orchestrator.ledger.summary import write_summary
from orchestrator.ledger.sweep_dir import SweepFolder
from orchestrator.preflight.inputs import Inputs
from orchestrator.report.terminal import Terminal
from orchestrator.search.warm_start import first_settings
from orchestrator.signals import Signals
from orchestrator.sweep import resume
from orchestrator.sweep.controller import SweepController
from orchestrator.tracking.writer import Writer
from trials.storage import StorageFailed


def run_sweep(
    loaded: LoadedConfig,
    terminal: Terminal,
    signals: Signals,
    resumed: SweepFolder | None = None,
    start_with: Sequence[Params] = (),
) -> dict[str, Any]:
    """Gives the summary, also of a sweep that was interrupted. A new sweep tries `start_with` first."""
    config = loaded.config
    try:
        folder = resumed or SweepFolder.create(config.output_dir, config.name)
    except OSError as error:
        raise loaded.error("output_dir", f"cannot write to {config.output_dir}: {error.strerror}") from None
    with folder.locked(), contextlib.closing(Ledger(folder.ledger)) as ledger:
        try:
            _Sweep(loaded, folder, ledger, terminal, signals).run(start_with)
        finally:
            if not ledger.state.config:  # it was refused before it began
                shutil.rmtree(folder.path, ignore_errors=True)
        return write_summary(ledger.state, folder)


class _Sweep:
    def __init__(
        self, loaded: LoadedConfig, folder: SweepFolder, ledger: Ledger, terminal: Terminal, signals: Signals
    ):
        self._loaded = loaded
        self._folder = folder
        self._ledger = ledger
        self._terminal = terminal
        self._signals = signals
        self._store = ArtifactStore(loaded, folder, terminal.warn)
        self._writer = Writer(loaded, folder, ledger, terminal.warn)

    def run(self, start_with: Sequence[Params]) -> None:
        loaded, state, terminal, store = self._loaded, self._ledger.state, self._terminal, self._store
        with contextlib.ExitStack() as stack:
            stack.callback(store.close)
            store.open()
            inputs = Inputs(loaded, store.inputs)
            fingerprints = inputs.check()
            for warning in inputs.warnings:
                terminal.warn(warning)
            if state.config:
                resume.refuse_changes(loaded, self._folder, state, fingerprints)
            stack.enter_context(terminal.noise_to(self._folder.driver_log))
            self._writer.connect()
            if state.status in ("completed", "failed") and not resume.is_extended(state, loaded):
                terminal.say("The latest sweep has ended. Raise search.max_trials to extend it.")
                store.download(state)
                self._writer.finish()
                return
            session = stack.enter_context(open_session(loaded, inputs, store))
            stack.enter_context(self._signals.deferred())
            first = state.first_settings if state.config else first_settings(loaded, start_with)
            rows = min((each.rows["validation"] for each in inputs.all_splits()), default=None)
            self._ledger.append(SweepStarted(loaded.resolved(), fingerprints, first, rows))
            self._writer.start()
            stack.callback(self._writer.finish, is_hurried=lambda: self._signals.received is not None)
            with terminal.following(self._ledger, self._folder, session.address):
                self._run_trials(session)
            if not self._signals.received:
                store.download(state)

    def _run_trials(self, session: ClusterSession) -> None:
        """Whatever goes wrong, the ledger says so if it can, and the sweep can be resumed."""
        controller = SweepController(self._loaded, self._ledger, self._store)
        try:
            run_attempts(controller, session, self._signals, self._terminal.warn)
        except Exception as error:
            controller.stop("interrupted", f"the driver failed: {type(error).__name__}: {str(error)[:300]}")
            with contextlib.suppress(StorageFailed):
                controller.close()
            raise
        controller.close()
