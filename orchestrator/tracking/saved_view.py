"""Builds a saved view for MLflow's UI, whose default view shows no metric, param or tag.

The format is that of the UI's Views menu, which has no API. The test of `ui` opens it in a browser.
"""

import json
from typing import Any

from orchestrator.tracking.names import Keys

VIEW = "trials"
VIEW_TAG = f"mlflow.sharedViewState.{VIEW}"
MAX_KEYS = 12  # a tag holds 5,000 characters
_METRICS = ("score", "batch_size", "settled_batch_size", "outcome_order")
_SECTIONS = ("Sweep", "Model metrics", "System metrics")  # the UI fills the last two itself


def saved_view(config: dict[str, Any], created_at: int) -> str:
    swept = list(config["parameters"])[:MAX_KEYS]
    parallel = {
        "type": "PARALLEL",
        # It leaves out a run that lacks a value on any axis.
        "selectedParams": [key for key in swept if "when" not in config["parameters"][key]],
        "selectedMetrics": ["settled_batch_size", "score"],
        "showAllRuns": True,
    }
    curves = [
        {"type": "LINE", "metricKey": key, "xAxisKey": "step", "scaleType": "linear", "lineSmoothness": 0}
        for key in Keys().of([f"eval_{config['metric']['name']}", "train_loss"]).values()
    ]
    state = {
        "selectedColumns": [
            *(f"metrics.`{name}`" for name in _METRICS),
            *(f"params.`{key}`" for key in swept),
            "tags.`outcome`",
        ],
        "runsHiddenMode": "FIRST_20_RUNS",
        "compareRunSections": [{"uuid": name, "name": name, "display": True} for name in _SECTIONS],
        "compareRunCharts": [
            chart | {"uuid": f"sweep-{place}", "metricSectionId": _SECTIONS[0]}
            for place, chart in enumerate([parallel, *curves])
        ],
    }
    return json.dumps({"name": "Trials", "createdAt": created_at, "state": json.dumps(state)})
