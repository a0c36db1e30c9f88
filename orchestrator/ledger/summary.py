"""Gives the sweep's result as `summary.json` holds it."""

import json
import math
from typing import Any

from orchestrator.ledger.caveats import caveats
from orchestrator.ledger.moves import tracking_uri_at
from orchestrator.ledger.state import SweepState, Trial
from orchestrator.ledger.sweep_dir import SweepFolder
from trials.storage import write_atomically

FORMAT = 1
_TRIAL_FIELDS = (
    "run_id params outcome reason score batch_size settled_batch_size oom_count optimizer_steps "
    "examples_seen exactness was_split was_rescued restarts tier repeat_of mean_score device_seconds "
    "needed_gpu_share reused_from"
)


def summarise(state: SweepState, folder: SweepFolder) -> dict[str, Any]:
    ranking, winner = state.ranking(), state.winner()
    ranks = {trial.id: rank for rank, trial in enumerate(ranking, start=1)}
    return {
        "format": FORMAT,
        "name": state.config["name"],
        "directory": str(folder.path),
        "status": state.status,
        "reason": state.reason,
        "metric": state.config["metric"],
        "inputs": state.inputs,
        "gpus": state.config["resources"]["gpus"],
        "device_seconds": state.device_seconds,
        "mlflow": {
            "tracking_uri": tracking_uri_at(folder.path.parent.parent, state.config),
            "experiment_id": state.experiment_id,
            "run_id": state.run_id,
        },
        "best": _best(winner, folder) | {"caveats": caveats(state)} if winner else None,
        "trials": [
            {
                "trial_id": trial.id,
                "rank": ranks.get(trial.id),
                **{name: getattr(trial, name) for name in _TRIAL_FIELDS.split()},
            }
            for trial in list(state.trials.values())
        ],
    }


def as_json(summary: dict[str, Any]) -> str:
    return json.dumps(summary, indent=2) + "\n"


def write_summary(state: SweepState, folder: SweepFolder) -> dict[str, Any]:
    summary = summarise(state, folder)
    write_atomically(folder.summary, as_json(summary))
    return summary


def _best(winner: Trial, folder: SweepFolder) -> dict[str, Any]:
    tested = winner.test_metrics or {}
    return {
        "trial_id": winner.id,
        "params": winner.params,
        "score": winner.score,
        "mean_score": winner.mean_score,
        "model_dir": str(folder.model(winner.id)),
        "test_metrics": {name: value if math.isfinite(value) else None for name, value in tested.items()},
    }
