"""Finds the address at which MLflow's UI shows a sweep, and saves the view if it is missing."""

from orchestrator.config.schema.sections import MlflowConfig
from orchestrator.config.uris import redact_uri
from orchestrator.ledger.reader import DRIVER_DIED, current_state
from orchestrator.ledger.state import SweepState
from orchestrator.ledger.sweep_dir import SweepFolder
from orchestrator.report.formatting import experiment_url, is_server
from orchestrator.report.view_address import address_without_view
from orchestrator.tracking.connection import described, unusable_store
from orchestrator.tracking.saved_view import save_view, saved_view, stored_views, view_address
from orchestrator.tracking.store import Run, Store
from orchestrator.tracking.writer import Warn, delivered_bytes
from trials.errors import InputError


class CannotShow(InputError):
    """The store works, but the sweep's ledger cannot be read or its runs are not there."""


class Addresses:
    def __init__(self, mlflow: MlflowConfig, server: str, warn: Warn) -> None:
        """`server` is the address of the UI, which for a database is not the tracking URI."""
        self._mlflow, self._server, self._warn = mlflow, server, warn
        self._store = Store(mlflow.tracking_uri)

    def of_experiment(self) -> str:
        try:
            found = self._store.find_experiment(self._mlflow.experiment)
        except Exception as error:
            self._on_no_answer(error)
            return experiment_url(self._server, None)
        if found is None:
            self._warn(f"the store has no experiment {self._mlflow.experiment}. Run `sweep` or `sync`")
        return experiment_url(self._server, found)

    def of_sweep(self, folder: SweepFolder) -> str:
        """Raises CannotShow."""
        try:
            state = current_state(folder)
        except (InputError, OSError) as error:
            raise CannotShow(str(error)) from None
        if state.run_id is None:
            advice = "Try again in a moment" if state.status == "running" else "Send them with `sync`"
            raise CannotShow(f"the records of the sweep {folder.id} have not reached MLflow. {advice}")
        by_score = address_without_view(self._server, str(state.experiment_id), state.run_id, state.goal)
        uri, sent_to = redact_uri(self._mlflow.tracking_uri), state.config["mlflow"]["tracking_uri"]
        try:
            parent = self._store.run(state.run_id)
        except Exception as error:
            self._on_no_answer(error)
            if sent_to == uri:
                return by_score
            parent = None
        if parent is None:
            elsewhere = f"They went to {sent_to}: name that with --set mlflow.tracking_uri=URI"
            cause = "They have been deleted" if sent_to == uri else elsewhere
            raise CannotShow(f"the runs of the sweep {folder.id} are not in {uri}. {cause}")
        is_behind = state.reason == DRIVER_DIED or delivered_bytes(folder) < folder.ledger.stat().st_size
        if is_behind and state.status != "running":
            self._warn(
                f"some records of the sweep {folder.id} have not reached MLflow. Send them with `sync`"
            )
        try:
            self._save_view(state, folder.id, parent)
        except Exception as error:
            cause = described(error, self._mlflow.tracking_uri)
            self._warn(f"cannot save the sweep's view, so it has MLflow's default charts: {cause}")
            return by_score
        return view_address(self._server, parent.experiment_id, parent.id)

    def _save_view(self, state: SweepState, sweep_id: str, parent: Run) -> None:
        """An earlier release, a killed sweep or a failed call leaves the view out. No run is changed."""
        if state.status == "running" and parent.id in stored_views(self._store, parent.experiment_id):
            return  # Its driver writes it, from a later state than this.
        view = saved_view(state, sweep_id, parent.created_at)
        save_view(self._store, parent.experiment_id, parent.id, view)

    def _on_no_answer(self, error: Exception) -> None:
        """A browser may still reach a server that does not answer here, as behind a login page."""
        if not is_server(uri := self._mlflow.tracking_uri):
            raise unusable_store(error, uri) from None
        self._warn(f"the tracking server did not answer: {described(error, uri)}")
