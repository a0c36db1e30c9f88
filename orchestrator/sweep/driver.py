"""Runs one sweep from its checks to its summary."""

import contextlib
import shutil
from typing import Any

from orchestrator.config.loading import LoadedConfig
from orchestrator.report.terminal import Terminal
from orchestrator.sweep import resuming
from orchestrator.sweep.assigning import Assigner
from orchestrator.sweep.cluster import Cluster, connected
from orchestrator.sweep.conductor import Conductor
from orchestrator.sweep.folder import SweepFolder
from orchestrator.sweep.inputs import Inputs
from orchestrator.sweep.ledger import Ledger
from orchestrator.sweep.resources import refuse_impossible, resolve_tiers
from orchestrator.sweep.shipping import Shipper
from orchestrator.sweep.signals import Signals
from orchestrator.sweep.stores import Store
from orchestrator.sweep.summary import write_summary
from orchestrator.sweep.tuning import Dispatch, run_attempts
from orchestrator.sweep.watch import Watch
from orchestrator.tracking.writer import Writer
from trials.storage import StorageFailed


def run_sweep(loaded: LoadedConfig, resume: bool, terminal: Terminal, signals: Signals) -> dict[str, Any]:
    """Gives the summary, also of a sweep that was interrupted."""
    config = loaded.config
    folder = resuming.sweep_to_resume(loaded) if resume else None
    if resume and folder is None:
        terminal.say("There is no sweep to resume, so a new one starts.")
    try:
        folder = folder or SweepFolder.create(config.output_dir, config.name)
    except OSError as error:
        raise loaded.error("output_dir", f"cannot write to {config.output_dir}: {error.strerror}") from None
    with folder.locked(), contextlib.closing(Ledger(folder.ledger)) as ledger:
        try:
            _Sweep(loaded, folder, ledger, terminal, signals).run()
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
        self._store = Store(loaded, folder)
        self._inputs = Inputs(loaded, self._store.inputs)
        self._writer = Writer(loaded, folder, ledger, terminal.warn)

    def run(self) -> None:
        loaded, state, terminal = self._loaded, self._ledger.state, self._terminal
        with contextlib.ExitStack() as stack:
            self._store.open()
            stack.callback(self._close_store)
            fingerprints = self._inputs.check()
            for warning in self._inputs.warnings:
                terminal.warn(warning)
            if state.config:
                resuming.refuse_changes(loaded, self._folder, state, fingerprints)
            stack.enter_context(terminal.noise_to(self._folder.driver_log))
            self._writer.connect()
            if state.status in ("completed", "failed") and not resuming.is_extended(state, loaded):
                terminal.say("The latest sweep has ended. Raise search.max_trials to extend it.")
                self._store.bring_home(state)
                self._writer.finish()
                return
            self._run_on(stack.enter_context(connected(loaded)), fingerprints)

    def _run_on(self, cluster: Cluster, fingerprints: dict[str, str]) -> None:
        loaded, ledger, store = self._loaded, self._ledger, self._store
        self._signals.install()
        nodes = cluster.nodes()
        tiers = resolve_tiers(loaded, [*nodes.values(), *cluster.on_demand])
        refuse_impossible(loaded, tiers, [*nodes.values(), *cluster.on_demand])
        able = [key for key, node in nodes.items() if any(tier.workers_on(node) for tier in tiers)]
        shipper = Shipper(loaded, store, able if cluster.address else [], has_unseen_nodes=not able)
        shipper.check_storage()
        shipper.code_folder()
        with self._signals.deferred():
            ledger.append("sweep_started", config=loaded.resolved(), inputs=fingerprints)
            self._writer.start()
            try:
                with self._terminal.following(ledger, self._folder, cluster.address):
                    conductor = Conductor(loaded, ledger, self._tidy_after)
                    watch = Watch(
                        conductor, ledger, cluster, loaded.config.resources, tiers[0], self._signals
                    )
                    assigner = Assigner(loaded, self._inputs, store, shipper, tiers)
                    _run_to_the_end(Dispatch(conductor, assigner.assign, watch.slots, watch.tick))
                if not self._signals.received:
                    store.bring_home(ledger.state)
                shipper.clean_nodes()
            finally:
                self._writer.finish(is_hurried=lambda: self._signals.received is not None)

    def _tidy_after(self, trial: Any) -> None:
        try:
            self._store.tidy_after(trial, self._ledger.state)
        except OSError as error:
            self._terminal.warn(f"cannot remove the files that trial {trial.id} no longer needs: {error}")

    def _close_store(self) -> None:
        with contextlib.suppress(OSError):
            self._store.close()


def _run_to_the_end(dispatch: Dispatch) -> None:
    """Whatever goes wrong, the ledger says so if it can, and the sweep can be resumed."""
    try:
        run_attempts(dispatch)
    except Exception as error:
        dispatch.conductor.stop(
            "interrupted", f"the driver failed: {type(error).__name__}: {str(error)[:300]}"
        )
        with contextlib.suppress(StorageFailed):
            dispatch.conductor.close()
        raise
    dispatch.conductor.close()
