"""Builds a sweep's saved view for MLflow's UI, whose default view is one collapsed row for each sweep.

The format is that of the UI's Views menu, which has no API. The test of `ui` opens it in a browser.
"""

import json
from typing import Any

from orchestrator.ledger.state import SweepState
from orchestrator.report.formatting import short_list
from orchestrator.report.view_address import charts_address, listing
from orchestrator.tracking.names import Keys
from orchestrator.tracking.run_updates import WINNER
from orchestrator.tracking.store import Store

MAX_KEYS = 12  # a tag holds 5,000 characters on older servers
MAX_VIEWS = 10  # The UI lets nobody save a view once an experiment has 40.
_KEY = "sweep-"  # before the parent run's id
_TAG = f"mlflow.sharedViewState.{_KEY}"
_RUN_NAME = "attributes.`Run Name`"
_MAIN, _RERUNS, _REST = "Sweep", "Reruns", "Model metrics"  # sections of charts. The UI fills the last.


def saved_view(state: SweepState, sweep_id: str, created_at: int) -> str:
    parameters, metric = state.config["parameters"], state.config["metric"]["name"]
    swept = Keys().of(list(parameters)[:MAX_KEYS])
    curve, test = Keys().of([f"eval_{metric}", f"test_{metric}"]).values()
    # The table leaves out a column that no run has.
    metrics = ("score", "mean_score", test, "batch_size", "settled_batch_size", "outcome_order")
    columns = [
        f"tags.`{WINNER}`",
        *(f"metrics.`{name}`" for name in metrics),
        *(f"params.`{key}`" for key in swept.values()),
        *(f"tags.`{name}`" for name in ("outcome", "repeat_of", "reused_from")),
    ]
    # The chart leaves out a run that lacks a value on any axis, and a linked key only repeats an axis.
    axes = [key for name, key in swept.items() if not parameters[name].keys() & {"when", "from"}]
    line = {"type": "LINE", "xAxisKey": "step", "scaleType": "linear", "lineSmoothness": 0}
    charts: list[dict[str, Any]] = [
        {"type": "BAR", "metricKey": "score"},
        line | {"metricKey": curve},
        {"type": "PARALLEL", "selectedParams": axes, "selectedMetrics": ["score"], "showAllRuns": True},
        line | {"metricKey": "train_loss"},
        # The UI adds a chart for each metric that has none, and this one is only there to sort by.
        {"type": "BAR", "metricKey": "outcome_order", "deleted": True},
    ]
    sections = {_MAIN: _heading(state)}
    if reruns := [trial.id for trial in list(state.trials.values()) if trial.repeat_of]:
        sections[_RERUNS] = f"Seed reruns: {short_list(reruns)}"
        charts.append({"type": "BAR", "metricKey": "mean_score", "metricSectionId": _RERUNS})
    view = listing(str(state.run_id), state.goal) | {
        "selectedColumns": columns,
        "columnOrder": [_RUN_NAME, "runDateAndNestInfo", *columns[: 1 + len(metrics)]],
        "columnWidths": {_RUN_NAME: 280},
        "runsHiddenMode": "FIRST_10_RUNS",  # With more, the bars' labels are too small to read.
        "compareRunSections": [
            {"uuid": uuid, "name": name, "display": True, "columns": 2}
            for uuid, name in (sections | {_REST: _REST}).items()
        ],
        "compareRunCharts": [
            {"uuid": f"sweep-{place}", "metricSectionId": _MAIN} | chart for place, chart in enumerate(charts)
        ],
    }
    return json.dumps({"name": sweep_id, "createdAt": created_at, "state": json.dumps(view)})


def _heading(state: SweepState) -> str:
    """Names the winner, in the 30 characters that the UI shows.

    Beside its charts it has no column but the runs' names, and programs may look runs up by those.
    """
    if state.status == "running":
        return "The sweep is running"
    if (winner := state.winner()) is None:
        return "No trial gave a model"
    title = "Winner" if state.status == "completed" else "Best so far"
    return f"★ {title}: trial {winner.id}{'' if winner.mean_score is None else ', by mean'}"


def stored_views(store: Store, experiment_id: str) -> dict[str, str]:
    """Returns the sweeps' views by their parent run's id. Those that users have saved are not among them."""
    tags = store.experiment_tags(experiment_id)
    return {key.removeprefix(_TAG): view for key, view in tags.items() if key.startswith(_TAG)}


def save_view(store: Store, experiment_id: str, run_id: str, view: str) -> None:
    """Writes the view if it differs, and deletes those of the oldest other sweeps to make room."""
    views = stored_views(store, experiment_id)
    if views.pop(run_id, None) == view:
        return
    store.set_experiment_tag(experiment_id, _TAG + run_id, view)
    for old in sorted(views, key=lambda each: -json.loads(views[each])["createdAt"])[MAX_VIEWS - 1 :]:
        store.delete_experiment_tag(experiment_id, _TAG + old)


def view_address(server: str, experiment_id: str, run_id: str) -> str:
    # MLflow ignores the view if the address also holds a filter or an order.
    return charts_address(server, experiment_id, {"viewStateShareKey": _KEY + run_id})
