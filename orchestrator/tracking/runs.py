"""Applies changes to a sweep's MLflow runs. Any call may be repeated without harm."""

import io
import uuid
from pathlib import Path

from ruamel.yaml import YAML

from orchestrator.config.schema.sections import MlflowConfig
from orchestrator.config.uris import redact_uri
from orchestrator.ledger.event_log import Ledger, read_events, read_state
from orchestrator.ledger.events import SweepLinked, TrialLinked
from orchestrator.ledger.summary import as_json, summarise
from orchestrator.ledger.sweep_dir import SweepFolder
from orchestrator.report.formatting import ranking_markdown
from orchestrator.report.page.document import FILE_NAME, report_html
from orchestrator.tracking.connection import described
from orchestrator.tracking.failures.causes import BUSY, StoreError, diagnosed
from orchestrator.tracking.names import run_name
from orchestrator.tracking.run_updates import PARENT, RunChange
from orchestrator.tracking.saved_view import save_view, saved_view
from orchestrator.tracking.store import Experiment, Run, Store
from orchestrator.tracking.write_check import files_problem
from trials.errors import InputError, SettingError

KEY_TAG, FOLDER_TAG, END_TAG = "sweep.run_key", "sweep.directory", "sweep.ended_at"
_OF_A_GATEWAY = (BUSY, 502, 504)


class FilesRefused(StoreError):
    """Says that the parent run has all but its files."""


class Runs:
    def __init__(self, mlflow: MlflowConfig, folder: SweepFolder, ledger: Ledger, store: Store) -> None:
        self._mlflow = mlflow
        self._folder = folder
        self._ledger = ledger
        self._store = store
        self._in_doubt = {PARENT, *ledger.state.trials}
        self._experiment: Experiment | None = None
        self._owns_its_runs = False

    def connect(self) -> Experiment:
        if self._experiment is None:
            experiment = self._store.experiment(self._mlflow.experiment, self._folder.output_dir)
            if experiment.is_deleted:
                raise SettingError(
                    "mlflow.experiment",
                    f"the experiment {experiment.name} is deleted, and MLflow keeps its name. Choose "
                    f"another, or restore it with `mlflow experiments restore -x {experiment.id}`",
                )
            self._experiment = experiment
        return self._experiment

    def leave_the_original(self, created_at: dict[str, int]) -> bool:
        """Gives a copy or a backup of a sweep runs of its own, which start empty. Returns whether it has."""
        if self._owns_its_runs:
            return False
        parent, here = self._store.run(self._run_id(PARENT, created_at)), str(self._folder.path)
        is_copy = parent is not None and (
            self._has_ended_elsewhere(parent) or self._has_another_owner(parent)
        )
        if is_copy:
            self._folder.delivered.unlink(missing_ok=True)
            sweep = f"{here}/{self._ledger.state.run_id}"
            parent_id = self._new_parent(sweep, created_at, is_in_doubt=True)
            for trial in list(self._ledger.state.trials):
                if trial in created_at:
                    self._link_trial(trial, parent_id, sweep, created_at, is_in_doubt=True)
            # This comes last, so that all of it is done again after a kill.
            self._ledger.append(SweepLinked(self.connect().id, parent_id))
        elif parent is not None and parent.tags.get(FOLDER_TAG) != here:
            self._store.set_tag(parent.id, FOLDER_TAG, here)
        self._owns_its_runs = True
        return is_copy

    def _has_ended_elsewhere(self, parent: Run) -> bool:
        """Says whether the sweep has had an end that this ledger knows nothing of."""
        if parent.ended_at is None or parent.tags.get("outcome", "running") == "running":
            return False
        times = (int(event.time * 1000) for event, _ in read_events(self._folder.ledger))
        # MLflow's own time changes when a user logs to the run. The first release did not write the tag.
        return int(parent.tags.get(END_TAG, parent.ended_at)) not in times

    def _has_another_owner(self, parent: Run) -> bool:
        """A folder that was moved has none, nor has one that was copied together with its store."""
        other = SweepFolder(Path(parent.tags.get(FOLDER_TAG, self._folder.path)))
        try:
            if other.path.samefile(self._folder.path):
                return False
            theirs = read_state(other.ledger)
        except (OSError, InputError):
            return False
        uri = redact_uri(self._mlflow.tracking_uri)
        return theirs.run_id == parent.id and theirs.config["mlflow"]["tracking_uri"] == uri

    def apply(self, run: str, change: RunChange, created_at: dict[str, int]) -> None:
        """The files come last, so that a run closes without them. Raises FilesRefused if only they fail."""
        store, run_id = self._store, self._run_id(run, created_at)
        store.log_batch(run_id, change.metrics, change.params, change.tags)
        if not change.status:
            return
        state, has_ended = self._ledger.state, change.status != "RUNNING"
        if run == PARENT and has_ended:
            store.set_tag(run_id, END_TAG, str(change.time))
            store.set_tag(run_id, "mlflow.note.content", ranking_markdown(summarise(state, self._folder)))
        store.set_status(run_id, change.status, change.time)
        if run == PARENT:
            self._save_view(run_id, created_at[PARENT])
            self._attach_files(run_id, has_ended)

    def _save_view(self, run_id: str, created_at: int) -> None:
        view = saved_view(self._ledger.state, self._folder.id, created_at)
        try:
            save_view(self._store, self.connect().id, run_id, view)
        except Exception as error:  # A server may allow runs but not an experiment's tag.
            if diagnosed(error).status in _OF_A_GATEWAY:
                raise

    def _attach_files(self, run_id: str, has_ended: bool) -> None:
        store, state, config = self._store, self._ledger.state, io.StringIO()
        YAML().dump(state.config, config)
        try:
            store.log_text(run_id, config.getvalue(), "config.yaml")
            if has_ended:
                store.log_text(run_id, as_json(summarise(state, self._folder)), "summary.json")
                self._attach_report(run_id)
        except Exception as error:
            if (failure := diagnosed(error)).status in _OF_A_GATEWAY:
                raise
            self._note_no_report(run_id, error)  # This raises if MLflow itself is down.
            problem = files_problem(failure, self.connect(), self._mlflow.tracking_uri)
            raise FilesRefused(problem, is_transient=failure.is_transient) from error

    def _attach_report(self, run_id: str) -> None:
        """A report that cannot be made, or is too large for the server, holds up no record."""
        try:
            self._store.log_text(run_id, report_html(self._ledger.state, self._folder), FILE_NAME)
        except Exception as error:
            if diagnosed(error).is_transient:
                raise
            self._note_no_report(run_id, error)
        else:
            self._store.set_tag(run_id, "report", FILE_NAME)

    def _note_no_report(self, run_id: str, error: Exception) -> None:
        self._store.set_tag(run_id, "report", f"not attached: {described(error, self._mlflow.tracking_uri)}")

    def _run_id(self, run: str, created_at: dict[str, int]) -> str:
        state = self._ledger.state
        owner = state if run == PARENT else state.trials[run]
        if owner.run_id is None:
            # A search takes longer with every run in the experiment, so it is made only where there is doubt.
            is_in_doubt = run in self._in_doubt
            self._in_doubt.add(run)
            if run == PARENT:
                run_id = self._new_parent(self._folder.id, created_at, is_in_doubt)
                self._ledger.append(SweepLinked(self.connect().id, run_id))
            else:
                parent_id = self._run_id(PARENT, created_at)
                self._link_trial(run, parent_id, self._folder.id, created_at, is_in_doubt)
        return str(owner.run_id)

    def _new_parent(self, sweep: str, created_at: dict[str, int], is_in_doubt: bool) -> str:
        name, tags = self._folder.id.replace("/", " "), {FOLDER_TAG: str(self._folder.path)}
        return self._find_or_create(sweep, PARENT, name, tags, created_at, is_in_doubt)

    def _link_trial(
        self, trial: str, parent_id: str, sweep: str, created_at: dict[str, int], is_in_doubt: bool
    ) -> None:
        name = run_name(trial, self._ledger.state.trials[trial].params)
        tags = {"mlflow.parentRunId": parent_id, "trial_id": trial}
        run_id = self._find_or_create(sweep, trial, name, tags, created_at, is_in_doubt)
        self._ledger.append(TrialLinked(trial, run_id))

    def _find_or_create(
        self,
        sweep: str,
        run: str,
        name: str,
        tags: dict[str, str],
        created_at: dict[str, int],
        is_in_doubt: bool,
    ) -> str:
        """Returns the run's id. The run may exist if its creation timed out, or if the driver then died."""
        key = uuid.uuid5(uuid.NAMESPACE_OID, f"{sweep}/{created_at[PARENT]}/{run}").hex
        experiment_id, time = self.connect().id, created_at[run]
        # The time tells this trial from its namesake in a copy of the sweep, or from before a restore.
        if is_in_doubt and (found := self._store.find_run(experiment_id, KEY_TAG, key, time)):
            return found
        return self._store.create_run(experiment_id, time, tags | {KEY_TAG: key}, name)
