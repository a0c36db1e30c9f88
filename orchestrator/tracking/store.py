"""Makes the calls to MLflow that a sweep's runs need. Only plain data goes in and out."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from orchestrator.tracking.connection import ensure_experiment, import_mlflow, open_client, unless_error
from orchestrator.tracking.database import tidy_database
from orchestrator.tracking.names import storable


class Experiment(NamedTuple):
    id: str
    name: str
    is_deleted: bool
    artifact_location: str


class Run(NamedTuple):
    id: str
    experiment_id: str
    created_at: int
    ended_at: int | None
    tags: dict[str, str]


class Store:
    def __init__(self, uri: str) -> None:
        self._uri = uri
        self._opened: Any = None

    @property
    def _client(self) -> Any:
        self._opened = self._opened or open_client(self._uri)
        return self._opened

    def load(self) -> None:
        """Imports MLflow, so that a later call's time is the store's own."""
        import_mlflow()

    def experiment(self, name: str, output_dir: Path) -> Experiment:
        found = ensure_experiment(self._client, name, output_dir)
        is_deleted = found.lifecycle_stage == "deleted"
        return Experiment(found.experiment_id, found.name, is_deleted, found.artifact_location)

    def find_experiment(self, name: str) -> str | None:
        """Returns the experiment's id, or None if the store lacks it or it is deleted."""
        found = self._client.get_experiment_by_name(name)
        return found.experiment_id if found and found.lifecycle_stage != "deleted" else None

    def experiment_tags(self, experiment_id: str) -> dict[str, str]:
        return self._client.get_experiment(experiment_id).tags

    def delete_experiment_tag(self, experiment_id: str, key: str) -> None:
        # Another sweep may have deleted it in the meantime.
        unless_error("RESOURCE_DOES_NOT_EXIST", self._client.delete_experiment_tag, experiment_id, key)

    def set_experiment_tag(self, experiment_id: str, key: str, value: str) -> None:
        self._client.set_experiment_tag(experiment_id, key, value)

    def find_run(self, experiment_id: str, tag: str, value: str, created_at: int | None = None) -> str | None:
        since = "" if created_at is None else f" and attributes.start_time = {created_at}"
        found = self._client.search_runs([experiment_id], f"tags.`{tag}` = '{value}'{since}", max_results=1)
        return found[0].info.run_id if found else None

    def run(self, run_id: str) -> Run | None:
        """Returns the run, or None if the store lacks it or it is deleted."""
        found = unless_error("RESOURCE_DOES_NOT_EXIST", self._client.get_run, run_id)
        if found is None or found.info.lifecycle_stage == "deleted":
            return None
        info = found.info
        return Run(run_id, info.experiment_id, info.start_time, info.end_time, found.data.tags)

    def create_run(self, experiment_id: str, created_at: int, tags: dict[str, str], name: str) -> str:
        return self._client.create_run(experiment_id, created_at, tags, storable(name)).info.run_id

    def delete_run(self, run_id: str) -> None:
        self._client.delete_run(run_id)

    def log_batch(
        self, run_id: str, metrics: Sequence[Sequence[Any]], params: dict[str, str], tags: dict[str, str]
    ) -> None:
        from mlflow.entities import Metric, Param, RunTag

        self._client.log_batch(
            run_id,
            [Metric(*row) for row in metrics],
            [Param(key, storable(value)) for key, value in params.items()],
            [RunTag(key, storable(value)) for key, value in tags.items()],
            synchronous=True,
        )

    def set_tag(self, run_id: str, key: str, value: str) -> None:
        self._client.set_tag(run_id, key, storable(value))

    def log_text(self, run_id: str, text: str, file_name: str) -> None:
        tidy_database(self._uri)  # A command that sees the store under another path may have relocated it.
        self._client.log_text(run_id, storable(text), file_name)

    def set_status(self, run_id: str, status: str, time: int) -> None:
        if status == "RUNNING":
            self._client.update_run(run_id, status=status)
        else:
            self._client.set_terminated(run_id, status, time)
