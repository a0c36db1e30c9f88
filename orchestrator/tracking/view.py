"""A saved view for MLflow's UI, whose own first view shows no metric, param or tag.

The format is that of the UI's Views menu, which has no API. The test of `ui` opens it in a browser.
"""

import json
from typing import Any

VIEW = "trials"
VIEW_TAG = f"mlflow.sharedViewState.{VIEW}"
MOST_KEYS = 12  # a tag holds 5,000 characters


def saved_view(config: dict[str, Any], created_at: int) -> str:
    swept = list(config["parameters"])[:MOST_KEYS]
    columns = [
        *(f"metrics.`{name}`" for name in ("score", "batch_size", "settled_batch_size")),
        *(f"params.`{key}`" for key in swept),
        "tags.`outcome`",
    ]
    section = {"uuid": "sweep", "name": "Sweep", "display": True, "isReordered": False}
    parallel = {
        "uuid": "parallel",
        "type": "PARALLEL",
        "metricSectionId": section["uuid"],
        "selectedParams": swept,
        "selectedMetrics": ["settled_batch_size", "score"],
        "showAllRuns": True,
    }
    state = {
        "selectedColumns": columns,
        "runsHiddenMode": "FIRST_20_RUNS",
        "compareRunSections": [section],
        "compareRunCharts": [parallel],
    }
    return json.dumps({"name": "Trials", "createdAt": created_at, "state": json.dumps(state)})
