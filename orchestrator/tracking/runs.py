"""Applies changes to a sweep's MLflow runs. Any call may be repeated without harm."""

import contextlib
import io
import uuid
from typing import Any

from ruamel.yaml import YAML

from orchestrator.config.loader import LoadedConfig
from orchestrator.ledger.event_log import Ledger
from orchestrator.ledger.events import SweepLinked, TrialLinked
from orchestrator.ledger.summary import as_json, summarise
from orchestrator.ledger.sweep_dir import SweepFolder
from orchestrator.report.formatting import ranking_markdown
from orchestrator.report.page.document import FILE_NAME, report_html
from orchestrator.tracking.connection import artifact_root, described, open_client
from orchestrator.tracking.names import run_name
from orchestrator.tracking.run_updates import PARENT, RunChange
from orchestrator.tracking.saved_view import VIEW_TAG, saved_view

KEY_TAG = "sweep.run_key"


class Runs:
    def __init__(self, loaded: LoadedConfig, folder: SweepFolder, ledger: Ledger) -> None:
        self._loaded = loaded
        self._folder = folder
        self._ledger = ledger
        self._client: Any = None
        self._in_doubt = {PARENT, *ledger.state.trials}
        self._experiment_id: str | None = None

    def connect(self) -> None:
        from mlflow.exceptions import MlflowException

        config = self._loaded.config
        self._client = self._client or open_client(config.mlflow.tracking_uri)
        if self._experiment_id is not None:
            return
        name = config.mlflow.experiment
        experiment = self._client.get_experiment_by_name(name)
        if experiment is None:
            root = artifact_root(config.mlflow.tracking_uri, config.output_dir)
            try:
                self._client.create_experiment(
                    name, root, {"mlflow.experimentKind": "custom_model_development"}
                )
            except MlflowException as error:
                if error.error_code != "RESOURCE_ALREADY_EXISTS":  # another sweep was quicker
                    raise
            experiment = self._client.get_experiment_by_name(name)
        if experiment.lifecycle_stage == "deleted":
            raise self._loaded.error(
                "mlflow.experiment",
                f"the experiment {name} is deleted, and MLflow keeps its name. Choose another, or restore it "
                f"with `mlflow experiments restore -x {experiment.experiment_id}`",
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
            with contextlib.suppress(MlflowException):  # a server may let us add runs, but no more
                view = saved_view(self._ledger.state.config, change.time)
                client.set_experiment_tag(self._experiment_id, VIEW_TAG, view)
        if change.status == "RUNNING":
            client.update_run(run_id, status="RUNNING")
        elif change.status:
            client.set_terminated(run_id, change.status, change.time)
            if run == PARENT:
                self._attach_report(run_id)

    def _attach_report(self, run_id: str) -> None:
        """No record waits for it. If the server is down, the tag fails too, and all is tried again."""
        try:
            self._client.log_text(run_id, report_html(self._ledger.state, self._folder), FILE_NAME)
        except Exception as error:
            reason = described(error, self._loaded.config.mlflow.tracking_uri)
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
        """A run may exist although its creation timed out, or although the driver died before noting it."""
        key = uuid.uuid5(uuid.NAMESPACE_OID, f"{self._folder.id}/{created_at[PARENT]}/{run}").hex
        # A search takes longer with every run in the experiment, so it is made only where there is doubt.
        is_in_doubt = run in self._in_doubt
        self._in_doubt.add(run)
        query = f"tags.`{KEY_TAG}` = '{key}'"
        found = self._client.search_runs([self._experiment_id], query, max_results=1) if is_in_doubt else []
        made = (
            found[0]
            if found
            else self._client.create_run(self._experiment_id, created_at[run], tags | {KEY_TAG: key}, name)
        )
        return made.info.run_id
