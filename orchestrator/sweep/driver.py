"""Runs one sweep from its checks to its summary."""

import json
import shutil
import time
import traceback
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict
from typing import Any

from orchestrator.cluster.artifacts import ArtifactStore
from orchestrator.cluster.session import ClusterSession, open_session
from orchestrator.cluster.tune_backend import run_attempts
from orchestrator.config.loader import LoadedConfig
from orchestrator.config.schema.search_space import Params
from orchestrator.config.uris import redact_text
from orchestrator.ledger.event_log import Ledger
from orchestrator.ledger.events import SweepStarted
from orchestrator.ledger.moves import Place
from orchestrator.ledger.summary import write_summary
from orchestrator.ledger.sweep_dir import SweepFolder
from orchestrator.preflight.inputs import BASE_MODEL, CODE, FINGERPRINT_FORMAT, Inputs
from orchestrator.preflight.usual_rate import usual_rate
from orchestrator.report.terminal import Terminal
from orchestrator.schedulers.time_budget import TimeBudget, counted_startup
from orchestrator.search.earlier_sweeps import earlier_scores
from orchestrator.search.samplers.observations import Evidence
from orchestrator.search.warm_start import first_settings
from orchestrator.signals import Signals
from orchestrator.sweep import resume, takeover
from orchestrator.sweep.controller import SweepController, sampler_and_scheduler
from orchestrator.sweep.function_task import FunctionTask
from orchestrator.sweep.leftovers import clear_leftovers
from orchestrator.sweep.reuse.build_job import on_a_worker
from orchestrator.sweep.reuse.conditions import Conditions
from orchestrator.sweep.reuse.importing import Reuse
from orchestrator.sweep.services import Services
from orchestrator.sweep.smoke.run import SmokeTest
from orchestrator.tracking.writer import Writer
from trials.errors import SettingError
from trials.storage import StorageFailed, write_atomically


def run_sweep(
    loaded: LoadedConfig,
    terminal: Terminal,
    signals: Signals,
    resumed: SweepFolder | None = None,
    start_with: Sequence[Params] = (),
    inputs: Inputs | None = None,
    services: Services | None = None,
    function: FunctionTask | None = None,
) -> dict[str, Any]:
    """Runs or resumes a sweep, and returns its summary, also if it was interrupted.

    A new sweep tries the settings in `start_with` before the config's own. Given `inputs` must be checked
    already. `function` is what the config's task names, if the Python API was given a function.
    """
    config = loaded.config
    clear_leftovers(config)
    try:
        folder = resumed or SweepFolder.create(config.output_dir, config.name)
    except OSError as error:
        raise SettingError("output_dir", f"cannot write to {config.output_dir}: {error.strerror}") from None
    with folder.locked(), closing(Ledger(folder.ledger)) as ledger:
        try:
            _run(
                resume.as_begun(loaded, ledger.state),
                folder,
                ledger,
                terminal,
                signals,
                start_with,
                inputs,
                services or Services(),
                function,
            )
        finally:
            if not ledger.state.config:  # The sweep was refused before it began.
                shutil.rmtree(folder.path, ignore_errors=True)
        takeover.point_adapters_at_their_base(loaded, folder)
        return write_summary(ledger.state, folder)


def _run(
    loaded: LoadedConfig,
    folder: SweepFolder,
    ledger: Ledger,
    terminal: Terminal,
    signals: Signals,
    start_with: Sequence[Params],
    inputs: Inputs | None,
    services: Services,
    function: FunctionTask | None,
) -> None:
    config, state = loaded.config, ledger.state
    sampler, _ = sampler_and_scheduler(loaded)
    mlflow = services.store(config.mlflow.tracking_uri)
    is_dict = not loaded.path.exists()  # It gets a file, for `report`, `ui` and `sync` to take.
    config_file = folder.config if is_dict else loaded.path
    writer = Writer(config.mlflow, folder, ledger, terminal.warn, config_file, mlflow, loaded.overrides)
    store = ArtifactStore(folder, config.storage, config.keep_models, terminal.warn)
    budget, spent = TimeBudget(config.search.max_minutes), state.seconds
    signals.deadline = budget.deadline(signals.began, spent)
    with closing(store), ExitStack() as stack:
        preparing = stack.enter_context(ExitStack())
        preparing.enter_context(signals.within_deadline())
        store.open()
        if inputs is None:
            inputs = Inputs(loaded, store.inputs)
            if function is not None:
                function.add_to(inputs.snapshot, loaded.path.parent, store.inputs)
            inputs.check(base_model=state.inputs.get(BASE_MODEL, ""))
        for warning in inputs.warnings:
            terminal.warn(warning)
        fingerprints = inputs.fingerprints()
        if state.config:
            resume.refuse_changes(loaded, folder, state, inputs)
            store.take_over(state)
            takeover.take_over(loaded, folder, ledger)
        has_ended = state.status in ("completed", "failed") and not state.is_winner_unchecked
        has_ended = has_ended and not resume.is_extended(state, config.search)
        smoke = SmokeTest(loaded, inputs, terminal)
        if not has_ended and (not state.config or state.inputs.get(CODE) != fingerprints.get(CODE)):
            smoke.run_here(store.inputs)
        stack.enter_context(terminal.redirected_to(folder.driver_log))
        writer.connect()
        if has_ended:
            preparing.close()
            terminal.say(f"The latest sweep has ended. {resume.how_to_extend(config.search)}")
            store.download(state)
            store.restore_paths(state)
            writer.finish()
            return
        cluster = stack.enter_context(ExitStack())
        session = cluster.enter_context(open_session(loaded, inputs, store, services.ray_node))
        session.first_reads.replay(folder.ledger, Place.today(loaded))
        smoke.run_on_workers(session, store, signals)
        conditions, reuse = Conditions(loaded, inputs), None
        if config.search.reuse and not state.config:
            reuse = Reuse(loaded, conditions, on_a_worker(session, store, signals, terminal), terminal.say)
        preparing.close()
        stack.enter_context(signals.deferred())
        first = first_settings(loaded, state, start_with)
        rows = min((each.rows["validation"] for each in inputs.all_splits()), default=None)
        if is_dict:
            write_atomically(config_file, json.dumps(loaded.resolved(), indent=2) + "\n")
        evidence = state.evidence
        if sampler.takes_evidence and not state.config:
            evidence = _evidence(loaded, inputs, terminal)
        signals.deadline = budget.deadline(signals.began, spent, now := time.monotonic())
        started = SweepStarted(
            loaded.resolved(),
            fingerprints,
            first,
            rows,
            FINGERPRINT_FORMAT,
            evidence,
            loaded.written_forms(),
            session.first_reads.files,
            startup_seconds=counted_startup(now - signals.began),
            **takeover.origin(loaded),
        )
        if reuse:
            reuse.begin(ledger, started, store)
            session.first_reads.replay(folder.ledger)
        else:
            ledger.append(started)
        writer.start()
        stack.callback(writer.finish, is_hurried=lambda: signals.received is not None)
        stack.callback(cluster.close)  # Ray is left while MLflow takes the last records.
        stack.callback(writer.begin_last_round)
        with terminal.following(ledger, folder.id, session.address):
            _run_trials(SweepController(loaded, ledger, store, conditions.of), session, signals, terminal)
        if not signals.received:
            store.download(state)
        store.restore_paths(state)


def _evidence(loaded: LoadedConfig, inputs: Inputs, terminal: Terminal) -> dict[str, Any]:
    if earlier := earlier_scores(loaded, inputs.fingerprints(), inputs.scripts_data):
        count = sum(map(len, earlier.values()))
        terminal.say(f"The search learns from {count} trials of {', '.join(earlier)}.")
    return asdict(Evidence(usual_rate(loaded, inputs), earlier, inputs.scripts_data))


def _run_trials(
    controller: SweepController, session: ClusterSession, signals: Signals, terminal: Terminal
) -> None:
    """Runs the trials. Any error goes into the ledger if it can, and leaves the sweep resumable."""
    try:
        run_attempts(controller, session, signals, terminal.warn, controller.should_save)
    except SettingError as error:  # The user's sampler has failed, and a mended one can resume the sweep.
        traceback.print_exception(error)
        controller.stop("interrupted", f"{error} (the traceback is in driver.log)")
    except Exception as error:
        cause = redact_text(str(error))[:300]  # Half a secret would not be found.
        controller.stop("interrupted", f"the driver failed: {type(error).__name__}: {cause}")
        with suppress(StorageFailed):
            controller.close()
        raise
    controller.close()
