"""Gives addresses that open MLflow's UI on one sweep's trials and their charts."""

import json
from typing import Any
from urllib.parse import quote, urlencode

from orchestrator.report.formatting import experiment_url


def children_of(run_id: str) -> str:
    """Returns the search filter for a sweep's trials."""
    return f"tags.`mlflow.parentRunId` = '{run_id}'"


def listing(run_id: str, metric: str, is_ascending: bool) -> dict[str, Any]:
    """Returns the filter and the order. Any order but that by date also lists the runs without nesting."""
    order = {"orderByKey": f"metrics.`{metric}`", "orderByAsc": is_ascending}
    return {"searchFilter": children_of(run_id), **order}


def charts_address(server: str, experiment_id: str, options: dict[str, Any]) -> str:
    # A saved view cannot hold the choice between the table and the charts.
    query = urlencode({"compareRunsMode": "CHART", **options}, quote_via=quote)
    return f"{experiment_url(server, experiment_id)}&{query}"


def address_without_view(server: str, experiment_id: str, run_id: str, goal: str) -> str:
    """Returns an address that lists the sweep's trials by score, and needs no saved view in the store."""
    options = listing(run_id, "score", goal == "minimize")
    return charts_address(server, experiment_id, options | {"orderByAsc": json.dumps(options["orderByAsc"])})
