"""Describes each of a config's sweeps in one row, for `history`."""

from typing import Any

from orchestrator.ledger.reader import current_state
from orchestrator.ledger.state import SweepState
from orchestrator.ledger.sweep_dir import SweepFolder
from orchestrator.report.formatting import aligned, number, short_params
from trials.errors import InputError

UNREADABLE = "unreadable"
_FIELDS = "id status reason trials winner params metric score mean_score device_hours directory"


def sweep_row(folder: SweepFolder) -> dict[str, Any]:
    """Returns the same keys for every sweep. One that cannot be read must not hide the others."""
    row = dict.fromkeys(_FIELDS.split()) | {"id": folder.id, "directory": str(folder.path)}
    try:
        return row | _results(current_state(folder))
    except (InputError, OSError) as error:
        return row | {"status": UNREADABLE, "reason": str(error)}


def _results(state: SweepState) -> dict[str, Any]:
    winner, seconds = state.winner(), state.device_seconds
    row = {
        "status": state.status,
        "reason": state.reason,
        "trials": len(state.trials),
        "metric": state.config["metric"]["name"],
        "device_hours": None if seconds is None else seconds / 3600,
    }
    if winner is None:
        return row
    scores = {"score": winner.score, "mean_score": winner.mean_score}
    return row | scores | {"winner": winner.id, "params": winner.params}


def sweep_lines(rows: list[dict[str, Any]]) -> list[str]:
    means = ["mean_score"] if any(row["mean_score"] is not None for row in rows) else []
    keys = ["id", "status", "trials", "winner", "metric", "score", *means, "device_hours"]
    headings = {"mean_score": "mean", "device_hours": "device-hours"}
    table = [[*(headings.get(key, key) for key in keys), "parameters"]]
    for row in rows:
        cells = [*(number(row[key]) for key in keys), short_params(row["params"] or {})]
        table.append([cell.replace("\n", "\\n") for cell in cells])
    problems = [f"{row['id']}: {row['reason']}" for row in rows if row["status"] == UNREADABLE]
    return aligned(table) + (["", *problems] if problems else [])
