"""Fills in and checks the keys whose defaults depend on other keys."""

import os
from pathlib import Path

from orchestrator.config.parsing.errors import ConfigErrors
from orchestrator.config.schema.catalog import Catalog
from orchestrator.config.schema.search_space import MAX_TRIALS, Range, grid_size
from orchestrator.config.schema.sections import (
    MetricConfig,
    MlflowConfig,
    SchedulerConfig,
    SearchConfig,
    SweepConfig,
)
from orchestrator.config.uris import sqlite_uri, tracking_uri
from trials.errors import suggestion
from trials.spec import Goal
from trials.tasks import find_task

DEFAULT_TRIALS = 20


def complete_metric(metric: MetricConfig, catalog: Catalog, problems: ConfigErrors) -> MetricConfig:
    if catalog.task is None or problems.found_in("metric.name"):
        return metric
    known: dict[str, Goal] = {"loss": "minimize"}
    if not catalog.custom_trainer:
        known = {name: each.goal for name, each in find_task(catalog.task).metrics.items()}
    name = (metric.name.removeprefix("eval_") or metric.name) if metric.name else next(iter(known))
    natural = known.get(name)
    if natural is None and not catalog.custom_trainer:
        problems.add(
            "metric.name", f"the task {catalog.task} has no metric {name!r}. {suggestion(name, known)}"
        )
    elif natural is None and not metric.goal and not problems.found_in("metric.goal"):
        problems.add(
            "metric.goal", f"this key is required for your own metric {name!r}: maximize or minimize"
        )
    elif natural and metric.goal and metric.goal != natural:
        problems.warn("metric.goal", f"the usual goal for {name} is {natural}, so the worst trial will win")
    return metric.model_copy(update={"name": name, "goal": metric.goal or natural})


def complete_search(config: SweepConfig, problems: ConfigErrors) -> SearchConfig:
    search, parameters = config.search, config.parameters
    if problems.found_in("search.method"):
        return search
    ranges = [key for key, space in parameters.items() if isinstance(space, Range) and not space.step]
    method = search.method or (_method_for_ranges(config) if ranges else "grid")
    trials = search.max_trials or DEFAULT_TRIALS
    if method == "grid" and ranges:
        for key in ranges:
            problems.add(
                f"parameters.{key}",
                "grid search cannot cover a range. List values, give a step, "
                "or set search.method to gp, tpe or random",
            )
    elif method == "grid" or not parameters:
        trials = _grid_trials(int(grid_size(parameters)), search.max_trials, problems)
    return search.model_copy(update={"method": method, "max_trials": trials})


def _method_for_ranges(config: SweepConfig) -> str:
    if config.scheduler.type == "pbt":
        return "random"  # a population needs variety
    spaces = config.parameters.values()
    has_guess = any(space.guess not in (None, ()) for space in spaces)
    return "tpe" if any(space.when for space in spaces) and not has_guess else "gp"


def _grid_trials(size: int, asked: int | None, problems: ConfigErrors) -> int:
    if size > MAX_TRIALS:
        problems.add(
            "parameters",
            f"the grid has more points than the limit of {MAX_TRIALS:,}. "
            "List fewer values, or set search.method to gp, tpe or random",
        )
    elif asked and asked < size:
        problems.warn("search.max_trials", f"only the first {asked:,} of the grid's {size:,} points will run")
    return min(size, asked or size)


def complete_scheduler(scheduler: SchedulerConfig, search: SearchConfig) -> SchedulerConfig:
    # Whoever sets the rungs means ASHA's. Finalists must be completed, and the forecast lets few trials be.
    takes_forecast = search.method == "gp" and not (scheduler.model_fields_set - {"type"} or search.finalists)
    default = "none" if search.method == "grid" else "forecast" if takes_forecast else "asha"
    return scheduler.model_copy(update={"type": scheduler.type or default})


def complete_mlflow(
    mlflow: MlflowConfig, name: str, output_dir: Path, problems: ConfigErrors
) -> MlflowConfig:
    uri = mlflow.tracking_uri
    from_environment = os.environ.get("MLFLOW_TRACKING_URI")
    if not uri and from_environment and not problems.found_in("mlflow.tracking_uri"):
        try:
            uri = tracking_uri(from_environment, Path.cwd())
        except ValueError as error:
            problems.add("mlflow.tracking_uri", f"from MLFLOW_TRACKING_URI, {error}")
    uri = uri or sqlite_uri(output_dir / "mlflow.db")
    return mlflow.model_copy(update={"tracking_uri": uri, "experiment": mlflow.experiment or name})
