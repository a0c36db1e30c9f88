"""Applies changes to a sweep's MLflow runs. Any call may be repeated without harm."""

import contextlib
import io
import uuid
from typing import Any

from ruamel.yaml import YAML

from orchestrator.config.schema.sections import MlflowConfig
from orchestrator.ledger.event_log import Ledger
from orchestrator.ledger.events import SweepLinked, TrialLinked
from orchestrator.ledger.summary import as_json, summarise
from orchestrator.ledger.sweep_dir import SweepFolder
from orchestrator.report.formatting import ranking_markdown
from orchestrator.report.page.document import FILE_NAME, report_html
from orchestrator.tracking.connection import described, ensure_experiment, open_client
from orchestrator.tracking.names import run_name
from orchestrator.tracking.run_updates import PARENT, RunChange
from orchestrator.tracking.saved_view import VIEW_TAG, saved_view
from trials.errors import SettingError

KEY_TAG = "sweep.run_key"


class Runs:
    def __init__(self, mlflow: MlflowConfig, folder: SweepFolder, ledger: Ledger) -> None:
        self._mlflow = mlflow
        self._folder = folder
        self._ledger = ledger
        self._client: Any = None
        self._in_doubt = {PARENT, *ledger.state.trials}
        self._experiment_id: str | None = None

    def connect(self) -> None:
        self._client = self._client or open_client(self._mlflow.tracking_uri)
        if self._experiment_id is not None:
            return
        experiment = ensure_experiment(self._client, self._mlflow.experiment, self._folder.output_dir)
        if experiment.lifecycle_stage == "deleted":
            raise SettingError(
                "mlflow.experiment",
                f"the experiment {experiment.name} is deleted, and MLflow keeps its name. Choose another, "
                f"or restore it with `mlflow experiments restore -x {experiment.experiment_id}`",
            )
        self._experiment_id = experiment.experiment_id

    def apply(self, run: str, change: RunChange, created_at: dict[str, int]) -> None:
        from mlflow.entities import Metric, Param, RunTag
        from mlflow.exceptions import MlflowException

        client, run_id = self._client, self._run_id(run, created_at)
        client.log_batch(
            run_id,
            [Metric(*row) for row in change.metrics],
            [Param(*each) for each in change.params.items()],
            [RunTag(*each) for each in change.tags.items()],
            synchronous=True,
        )
        if run == PARENT and change.status:
            self._describe_sweep(run_id, has_ended=change.status != "RUNNING")
            with contextlib.suppress(MlflowException):  # A server may allow runs but not this tag.
                view = saved_view(self._ledger.state.config, change.time)
                client.set_experiment_tag(self._experiment_id, VIEW_TAG, view)
        if change.status == "RUNNING":
            client.update_run(run_id, status="RUNNING")
        elif change.status:
            client.set_terminated(run_id, change.status, change.time)
            if run == PARENT:
                self._attach_report(run_id)

    def _attach_report(self, run_id: str) -> None:
        """Attaches the report, or a tag that says why not. If the server is down, the tag fails too."""
        try:
            self._client.log_text(run_id, report_html(self._ledger.state, self._folder), FILE_NAME)
        except Exception as error:
            reason = described(error, self._mlflow.tracking_uri)
            self._client.set_tag(run_id, "report", f"not attached: {reason}")
        else:
            self._client.set_tag(run_id, "report", FILE_NAME)

    def _describe_sweep(self, run_id: str, has_ended: bool) -> None:
        state, text = self._ledger.state, io.StringIO()
        YAML().dump(state.config, text)
        self._client.log_text(run_id, text.getvalue(), "config.yaml")
        if has_ended:
            summary = summarise(state, self._folder)
            self._client.set_tag(run_id, "mlflow.note.content", ranking_markdown(summary))
            self._client.log_text(run_id, as_json(summary), "summary.json")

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
        query = f"tags.`{KEY_TAG}` = '{key}'"
        if is_in_doubt and (found := self._client.search_runs([self._experiment_id], query, max_results=1)):
            return found[0].info.run_id
        made = self._client.create_run(self._experiment_id, created_at[run], tags | {KEY_TAG: key}, name)
        return made.info.run_id
