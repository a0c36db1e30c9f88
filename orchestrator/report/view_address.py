"""Gives addresses that open MLflow's UI on one sweep's trials and their charts."""

import json
from typing import Any
from urllib.parse import quote, urlencode

from orchestrator.report.formatting import experiment_url


def listing(run_id: str, goal: str) -> dict[str, Any]:
    """Returns the filter for a sweep's trials, and the order by score, which also undoes their nesting."""
    order = {"orderByKey": "metrics.`score`", "orderByAsc": goal == "minimize"}
    return {"searchFilter": f"tags.`mlflow.parentRunId` = '{run_id}'", **order}


def charts_address(server: str, experiment_id: str, options: dict[str, Any]) -> str:
    # A saved view cannot hold the choice between the table and the charts.
    query = urlencode({"compareRunsMode": "CHART", **options}, quote_via=quote)
    return f"{experiment_url(server, experiment_id)}&{query}"


def address_without_view(server: str, experiment_id: str, run_id: str, goal: str) -> str:
    """Returns an address that lists the sweep's trials by score, and needs no saved view in the store."""
    options = listing(run_id, goal)
    return charts_address(server, experiment_id, options | {"orderByAsc": json.dumps(options["orderByAsc"])})
