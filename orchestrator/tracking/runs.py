"""Applies changes to a sweep's MLflow runs. Any call may be repeated without harm."""

import contextlib
import io
import uuid

from ruamel.yaml import YAML

from orchestrator.config.schema.sections import MlflowConfig
from orchestrator.ledger.event_log import Ledger
from orchestrator.ledger.events import SweepLinked, TrialLinked
from orchestrator.ledger.summary import as_json, summarise
from orchestrator.ledger.sweep_dir import SweepFolder
from orchestrator.report.formatting import ranking_markdown
from orchestrator.report.page.document import FILE_NAME, report_html
from orchestrator.tracking.connection import described
from orchestrator.tracking.names import run_name
from orchestrator.tracking.run_updates import PARENT, RunChange
from orchestrator.tracking.saved_view import save_view, saved_view
from orchestrator.tracking.store import Store
from trials.errors import SettingError

KEY_TAG = "sweep.run_key"


class Runs:
    def __init__(self, mlflow: MlflowConfig, folder: SweepFolder, ledger: Ledger, store: Store) -> None:
        self._mlflow = mlflow
        self._folder = folder
        self._ledger = ledger
        self._store = store
        self._in_doubt = {PARENT, *ledger.state.trials}
        self._experiment_id = ""

    def connect(self) -> None:
        if self._experiment_id:
            return
        experiment = self._store.experiment(self._mlflow.experiment, self._folder.output_dir)
        if experiment.is_deleted:
            raise SettingError(
                "mlflow.experiment",
                f"the experiment {experiment.name} is deleted, and MLflow keeps its name. Choose another, "
                f"or restore it with `mlflow experiments restore -x {experiment.id}`",
            )
        self._experiment_id = experiment.id

    def apply(self, run: str, change: RunChange, created_at: dict[str, int]) -> None:
        store, run_id = self._store, self._run_id(run, created_at)
        store.log_batch(run_id, change.metrics, change.params, change.tags)
        if run == PARENT and change.status:
            self._describe_sweep(run_id, has_ended=change.status != "RUNNING")
            view = saved_view(self._ledger.state, self._folder.id, created_at[PARENT])
            with contextlib.suppress(Exception):  # A server may allow runs but not an experiment's tag.
                save_view(store, self._experiment_id, run_id, view)
        if change.status:
            store.set_status(run_id, change.status, change.time)
            if run == PARENT and change.status != "RUNNING":
                self._attach_report(run_id)

    def _attach_report(self, run_id: str) -> None:
        """Attaches the report, or a tag that says why not. If the server is down, the tag fails too."""
        try:
            self._store.log_text(run_id, report_html(self._ledger.state, self._folder), FILE_NAME)
        except Exception as error:
            reason = described(error, self._mlflow.tracking_uri)
            self._store.set_tag(run_id, "report", f"not attached: {reason}")
        else:
            self._store.set_tag(run_id, "report", FILE_NAME)

    def _describe_sweep(self, run_id: str, has_ended: bool) -> None:
        state, text = self._ledger.state, io.StringIO()
        YAML().dump(state.config, text)
        self._store.log_text(run_id, text.getvalue(), "config.yaml")
        if has_ended:
            summary = summarise(state, self._folder)
            self._store.set_tag(run_id, "mlflow.note.content", ranking_markdown(summary))
            self._store.log_text(run_id, as_json(summary), "summary.json")

    def _run_id(self, run: str, created_at: dict[str, int]) -> str:
        state = self._ledger.state
        if run == PARENT:
            if state.run_id is None:
                tags = {"sweep.directory": str(self._folder.path)}
                run_id = self._find_or_create(run, self._folder.id.replace("/", " "), tags, created_at)
                self._ledger.append(SweepLinked(self._experiment_id, run_id))
            return str(state.run_id)
        trial = state.trials[run]
        if trial.run_id is None:
            tags = {"mlflow.parentRunId": self._run_id(PARENT, created_at), "trial_id": run}
            run_id = self._find_or_create(run, run_name(run, trial.params), tags, created_at)
            self._ledger.append(TrialLinked(run, run_id))
        return str(trial.run_id)

    def _find_or_create(self, run: str, name: str, tags: dict[str, str], created_at: dict[str, int]) -> str:
        """Returns the run's id. The run may exist if its creation timed out, or if the driver then died."""
        key = uuid.uuid5(uuid.NAMESPACE_OID, f"{self._folder.id}/{created_at[PARENT]}/{run}").hex
        # A search takes longer with every run in the experiment, so it is made only where there is doubt.
        is_in_doubt = run in self._in_doubt
        self._in_doubt.add(run)
        if is_in_doubt and (found := self._store.find_run(self._experiment_id, KEY_TAG, key)):
            return found
        return self._store.create_run(self._experiment_id, created_at[run], tags | {KEY_TAG: key}, name)
