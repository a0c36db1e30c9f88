"""Keeps every decision as a run in MLflow, in an experiment beside that of the sweeps."""

import time
import uuid
from pathlib import Path
from typing import Any

from orchestrator.config.fingerprint import digest
from orchestrator.config.uris import redact_uri
from orchestrator.tracking.connection import ensure_experiment
from orchestrator.tracking.models.registry import Registry
from orchestrator.tracking.names import storable
from trials.errors import SettingError

FORMAT = 1
KEY_TAG = "decision_key"


class DecisionLog:
    def __init__(self, registry: Registry, sweeps_experiment: str, output_dir: Path) -> None:
        self._client, self._subject = registry.client, registry.subject
        experiment = ensure_experiment(self._client, f"{sweeps_experiment} decisions", output_dir)
        if experiment.lifecycle_stage == "deleted":
            raise SettingError(
                "mlflow.experiment",
                f"the experiment {experiment.name!r} is deleted, and it says what was tried. Restore it with "
                f"`mlflow experiments restore -x {experiment.experiment_id}`",
            )
        self._experiment_id = experiment.experiment_id
        self._registry = redact_uri(self._client.registry_uri) if self._client.is_registry_apart else None

    def last_attempt(self, champion: int | None) -> str | None:
        """Returns the latest attempt's fingerprint, unless the champion that it left is now deleted."""
        query = f"tags.model = '{self._subject}' and tags.attempt != ''"
        runs = self._client.search_runs([self._experiment_id], query, 1, 1, ["attributes.start_time DESC"])
        tags = runs[0].data.tags if runs else {}
        if tags.get("registry") != self._registry:
            return None
        return None if tags.get("version") and champion is None else tags.get("attempt")

    def record(self, result: dict[str, Any], attempt: str = "", has_failed: bool = False) -> None:
        """Stores a result, in the form that `retrain --json` prints, with its attempt's fingerprint."""
        from mlflow.entities import Metric

        client, now = self._client, int(time.time() * 1000)
        verdict = {"decision": result["decision"], "decision_reason": storable(result["reason"])[:5000]}
        version = str(result["version"] or "")
        tags = verdict | {"model": self._subject, "version": version, "format": str(FORMAT)}
        tags |= {"registry": self._registry} if self._registry else {}
        if result["sweep"] and (parent := result["sweep"]["mlflow"]["run_id"]):
            tags["sweep_run_id"] = parent
            for key, value in verdict.items():
                client.set_tag(parent, key, value)
        name = f"{result['decision']} {self._subject}"
        # A job that is killed after this decides on the same sweep again.
        is_final = "sweep_run_id" in tags and not has_failed
        key = digest([tags["sweep_run_id"], name, version, attempt]) if is_final else uuid.uuid4().hex
        tags |= {"attempt": attempt, KEY_TAG: key}

        def find(client: Any) -> Any:
            found = client.search_runs([self._experiment_id], f"tags.{KEY_TAG} = '{key}'", 1, 1)
            return found[0] if found else None

        run = client.create_once(find, "create_run", self._experiment_id, now, tags, name).info
        run_id, now = run.run_id, run.start_time  # A metric that is sent again is then stored once.
        found = result["comparison"] or {}
        numbers = {key: value for key, value in found.items() if isinstance(value, int | float)}
        client.log_batch(run_id, [Metric(key, value, now, 0) for key, value in numbers.items()])
        client.set_terminated(run_id, "FAILED" if has_failed else "FINISHED")
