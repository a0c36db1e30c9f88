"""Makes the calls to MLflow that a sweep's runs need. Only plain data goes in and out."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from orchestrator.tracking.connection import ensure_experiment, open_client, unless_error

UNSUPPORTED = "UNSUPPORTED_STORE"


class StoreError(Exception):
    """Carries the text and the code of an error of MLflow's, for a process that has not imported MLflow."""

    def __init__(self, text: str, error_code: str | None = None) -> None:
        super().__init__(text, error_code)
        self.error_code = error_code

    def __str__(self) -> str:
        return str(self.args[0])


class Experiment(NamedTuple):
    id: str
    name: str
    is_deleted: bool


class Run(NamedTuple):
    id: str
    experiment_id: str
    created_at: int


class Store:
    def __init__(self, uri: str) -> None:
        self._uri = uri
        self._opened: Any = None

    @property
    def _client(self) -> Any:
        from mlflow.tracking.registry import UnsupportedModelRegistryStoreURIException

        try:
            self._opened = self._opened or open_client(self._uri)
        except (ImportError, UnsupportedModelRegistryStoreURIException) as error:
            raise StoreError(str(error), UNSUPPORTED) from error
        return self._opened

    def experiment(self, name: str, output_dir: Path) -> Experiment:
        found = ensure_experiment(self._client, name, output_dir)
        return Experiment(found.experiment_id, found.name, found.lifecycle_stage == "deleted")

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

    def find_run(self, experiment_id: str, tag: str, value: str) -> str | None:
        found = self._client.search_runs([experiment_id], f"tags.`{tag}` = '{value}'", max_results=1)
        return found[0].info.run_id if found else None

    def run(self, run_id: str) -> Run | None:
        """Returns the run, or None if the store lacks it or it is deleted."""
        found = unless_error("RESOURCE_DOES_NOT_EXIST", self._client.get_run, run_id)
        if found is None or found.info.lifecycle_stage == "deleted":
            return None
        return Run(run_id, found.info.experiment_id, found.info.start_time)

    def create_run(self, experiment_id: str, created_at: int, tags: dict[str, str], name: str) -> str:
        return self._client.create_run(experiment_id, created_at, tags, name).info.run_id

    def log_batch(
        self, run_id: str, metrics: Sequence[Sequence[Any]], params: dict[str, str], tags: dict[str, str]
    ) -> None:
        from mlflow.entities import Metric, Param, RunTag

        self._client.log_batch(
            run_id,
            [Metric(*row) for row in metrics],
            [Param(*each) for each in params.items()],
            [RunTag(*each) for each in tags.items()],
            synchronous=True,
        )

    def set_tag(self, run_id: str, key: str, value: str) -> None:
        self._client.set_tag(run_id, key, value)

    def log_text(self, run_id: str, text: str, file_name: str) -> None:
        self._client.log_text(run_id, text, file_name)

    def set_status(self, run_id: str, status: str, time: int) -> None:
        if status == "RUNNING":
            self._client.update_run(run_id, status=status)
        else:
            self._client.set_terminated(run_id, status, time)
