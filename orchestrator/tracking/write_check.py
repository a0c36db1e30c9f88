"""Proves before a sweep that MLflow takes a run and a file, with a run that is deleted at once."""

import time

from orchestrator.config.uris import redact_text
from orchestrator.tracking.connection import described, unless_error
from orchestrator.tracking.failures.causes import StoreError, diagnosed
from orchestrator.tracking.failures.retries import retried
from orchestrator.tracking.store import Experiment, Store
from trials.errors import SettingError

TAG = "sweep.write_check"
RETRY_SECONDS = 3
# A server gives these for files if it cannot reach its own store, or does not serve them.
_OF_THE_SERVERS_STORE = (500, 503)


class FilesDown(SettingError):
    """Says that the server cannot store files, which is all that it says of a short outage too."""


class WriteCheck:
    def __init__(self, store: Store, uri: str) -> None:
        self._store = store
        self._uri = uri
        self._may_have_left_a_run = True  # A killed sweep's check may have.

    def run(self, experiment: Experiment, patience: float | None = None) -> None:
        """Raises SettingError if only files fail, and otherwise MLflow's error."""
        store = self._store
        try:
            # A user who may not delete runs is left with one, which all later checks use.
            run_id = store.find_run(experiment.id, TAG, "true") or store.create_run(
                experiment.id, _now(), {TAG: "true"}, "write check"
            )
            # Another sweep's check may have deleted it.
            unless_error("INVALID_PARAMETER_VALUE", store.set_status, run_id, "FINISHED", _now())
            failure = self._store_a_file(run_id, patience or RETRY_SECONDS)
            self._delete(run_id)
        except Exception:
            self._may_have_left_a_run = True
            raise
        self._may_have_left_a_run = False
        if failure and (not failure.is_transient or failure.status in _OF_THE_SERVERS_STORE):
            kind = FilesDown if failure.is_transient else SettingError
            raise kind("mlflow.tracking_uri", files_problem(failure, experiment, self._uri))

    def clean_up(self, experiment: Experiment) -> None:
        """Deletes the run of a check that was cut short."""
        if self._may_have_left_a_run:
            self._may_have_left_a_run = False
            try:
                if run_id := self._store.find_run(experiment.id, TAG, "true"):
                    self._delete(run_id)
            except Exception:
                self._may_have_left_a_run = True
                raise

    def _store_a_file(self, run_id: str, patience: float) -> StoreError | None:
        try:
            retried(lambda: self._store.log_text(run_id, "ok\n", "check.txt"), patience)
        except Exception as error:
            return diagnosed(error)
        return None

    def _delete(self, run_id: str) -> None:
        unless_error("PERMISSION_DENIED", self._store.delete_run, run_id)


def files_problem(error: StoreError, experiment: Experiment, uri: str) -> str:
    """Says that MLflow takes runs but not their files, why, and what to do."""
    place = redact_text(experiment.artifact_location)
    if place.startswith("mlflow-artifacts:"):
        fix = error.fix or (
            "The server's log says why: it needs --serve-artifacts, and an --artifacts-destination that it "
            "can write to, with the library for it, such as boto3"
        )
    else:
        own = None if error.status else error.fix  # A bucket's 403 is not about MLflow's credentials.
        fix = f"{own or 'Let this command write there'}, or let a server store a new experiment's files"
    return f"MLflow takes runs, but not their files in {place}: {described(error, uri)}. {fix}"


def _now() -> int:
    return int(time.time() * 1000)
