"""Defines `retrain` and `rollback`, the commands that change a registered model."""

from typing import TYPE_CHECKING, Annotated

import typer

from orchestrator.cli.common import AsJson, Config, Overrides, Status, command, open_config, show
from trials.errors import SettingError

if TYPE_CHECKING:
    from orchestrator.report.terminal import Terminal
    from orchestrator.retraining.decision_log import Result
    from orchestrator.retraining.registry import Registry

Force = Annotated[
    bool, typer.Option("--force", help="Run even if nothing has changed since the last attempt.")
]


def retrain(
    config: Config, overrides: Overrides = None, force: Force = False, as_json: AsJson = False
) -> None:
    """Sweep, compare the winner with the champion, and promote it if it is better."""
    with command(next_step="run it again") as (terminal, signals), open_config(config, overrides) as loaded:
        from orchestrator.retraining.job import Retrainer, with_held_out_data
        from orchestrator.retraining.lock import model_lock, model_name
        from orchestrator.retraining.registry import open_registry
        from trials.worker import fork_server

        loaded = with_held_out_data(loaded)
        name = model_name(loaded)
        with (
            fork_server.opened(),
            model_lock(loaded, name) as scratch,
            open_registry(loaded, name, scratch) as registry,
        ):
            result, trouble = Retrainer(loaded, registry, terminal, signals).run(scratch, force)
        _show(terminal, registry, result, as_json)
    if trouble == "interrupted" and signals.received:
        raise typer.Exit(128 + signals.received)
    if trouble:
        raise typer.Exit(Status.NO_MODEL if trouble == "no model" else Status.FAILURE)


def rollback(config: Config, overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Move the alias back to the previous champion."""
    with (
        command(next_step="run it again") as (terminal, _),
        open_config(config, overrides, locations_only=True) as loaded,
    ):
        from orchestrator.retraining.lock import model_lock, model_name
        from orchestrator.retraining.registry import open_registry
        from orchestrator.retraining.rollback import roll_back
        from orchestrator.tracking.connection import database_file

        name, database = model_name(loaded), database_file(loaded.config.mlflow.tracking_uri)
        if database and not database.exists():
            raise SettingError(
                "mlflow.tracking_uri", f"there is no registry at {database}. Run `retrain` first"
            )
        with model_lock(loaded, name) as scratch, open_registry(loaded, name, scratch) as registry:
            result = roll_back(loaded, registry)
        _show(terminal, registry, result, as_json)


def _show(terminal: "Terminal", registry: "Registry", result: "Result", as_json: bool) -> None:
    standing = f"is version {result.version}" if result.version else "does not exist yet"
    decision = result.decision.replace("_", " ").capitalize()
    lines = [f"{decision}: {result.reason}.", f"models:/{registry.name}@{registry.alias} {standing}."]
    show(terminal, lines, result.as_data(), as_json)
