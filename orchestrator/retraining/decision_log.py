"""Keeps every decision as a run in MLflow, in an experiment beside that of the sweeps."""

import math
import time
from dataclasses import asdict, dataclass
from typing import Any, Literal

from orchestrator.config.loader import LoadedConfig
from orchestrator.retraining.decision import Comparison
from orchestrator.retraining.registry import Registry
from orchestrator.tracking.connection import artifact_root

FORMAT = 1


@dataclass(frozen=True)
class Result:
    decision: Literal["promoted", "kept", "skipped", "rolled_back"]
    reason: str
    version: int | None  # the champion's, afterwards
    sweep: dict[str, Any] | None = None
    comparison: Comparison | None = None

    def as_data(self) -> dict[str, Any]:
        found = self.comparison and {
            name: None if isinstance(value, float) and not math.isfinite(value) else value
            for name, value in asdict(self.comparison).items()
        }
        return {"format": FORMAT} | asdict(self) | {"comparison": found}


class DecisionLog:
    def __init__(self, loaded: LoadedConfig, registry: Registry) -> None:
        config, client = loaded.config, registry.client
        self._client = client
        self._subject = f"{registry.name}@{registry.alias}"
        name = f"{config.mlflow.experiment} decisions"
        experiment = client.get_experiment_by_name(name)
        if experiment is None:
            root = artifact_root(config.mlflow.tracking_uri, config.output_dir)
            tags = {"mlflow.experimentKind": "custom_model_development"}
            experiment = client.get_experiment(client.create_experiment(name, root, tags))
        if experiment.lifecycle_stage == "deleted":
            raise loaded.error(
                "mlflow.experiment",
                f"the experiment {name!r} is deleted, and it says what was tried. Restore it with "
                f"`mlflow experiments restore -x {experiment.experiment_id}`",
            )
        self._experiment_id = experiment.experiment_id

    def last_attempt(self, champion: int | None) -> str | None:
        """The latest attempt's fingerprint, unless the champion that it left has been deleted since."""
        query = f"tags.model = '{self._subject}' and tags.attempt != ''"
        runs = self._client.search_runs([self._experiment_id], query, 1, 1, ["attributes.start_time DESC"])
        tags = runs[0].data.tags if runs else {}
        return None if tags.get("version") and champion is None else tags.get("attempt")

    def record(self, result: Result, attempt: str = "", has_failed: bool = False) -> None:
        from mlflow.entities import Metric

        client, now = self._client, int(time.time() * 1000)
        said = {"decision": result.decision, "decision_reason": result.reason[:5000]}
        tags = said | {"model": self._subject, "version": str(result.version or ""), "format": str(FORMAT)}
        if result.sweep and (parent := result.sweep["mlflow"]["run_id"]):
            tags["sweep_run_id"] = parent
            for key, value in said.items():
                client.set_tag(parent, key, value)
        name = f"{result.decision} {self._subject}"
        run_id = client.create_run(self._experiment_id, now, tags | {"attempt": attempt}, name).info.run_id
        found = result.as_data()["comparison"] or {}
        numbers = {key: value for key, value in found.items() if isinstance(value, int | float)}
        client.log_batch(run_id, [Metric(key, value, now, 0) for key, value in numbers.items()])
        client.set_terminated(run_id, "FAILED" if has_failed else "FINISHED")
