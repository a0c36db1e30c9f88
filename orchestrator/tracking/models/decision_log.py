"""Keeps every decision as a run in MLflow, in an experiment beside that of the sweeps."""

import time
from pathlib import Path
from typing import Any

from orchestrator.tracking.connection import ensure_experiment
from orchestrator.tracking.models.registry import Registry
from trials.errors import SettingError

FORMAT = 1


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

    def last_attempt(self, champion: int | None) -> str | None:
        """Returns the latest attempt's fingerprint, unless the champion that it left is now deleted."""
        query = f"tags.model = '{self._subject}' and tags.attempt != ''"
        runs = self._client.search_runs([self._experiment_id], query, 1, 1, ["attributes.start_time DESC"])
        tags = runs[0].data.tags if runs else {}
        return None if tags.get("version") and champion is None else tags.get("attempt")

    def record(self, result: dict[str, Any], attempt: str = "", has_failed: bool = False) -> None:
        """Stores a result, in the form that `retrain --json` prints, with its attempt's fingerprint."""
        from mlflow.entities import Metric

        client, now = self._client, int(time.time() * 1000)
        verdict = {"decision": result["decision"], "decision_reason": result["reason"][:5000]}
        version = str(result["version"] or "")
        tags = verdict | {"model": self._subject, "version": version, "format": str(FORMAT)}
        if result["sweep"] and (parent := result["sweep"]["mlflow"]["run_id"]):
            tags["sweep_run_id"] = parent
            for key, value in verdict.items():
                client.set_tag(parent, key, value)
        name = f"{result['decision']} {self._subject}"
        run_id = client.create_run(self._experiment_id, now, tags | {"attempt": attempt}, name).info.run_id
        found = result["comparison"] or {}
        numbers = {key: value for key, value in found.items() if isinstance(value, int | float)}
        client.log_batch(run_id, [Metric(key, value, now, 0) for key, value in numbers.items()])
        client.set_terminated(run_id, "FAILED" if has_failed else "FINISHED")
