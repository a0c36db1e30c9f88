"""Defines `retrain` and `rollback`, the commands that change a registered model."""

from typing import TYPE_CHECKING, Annotated

import typer

from orchestrator.cli.common import AsJson, Config, Overrides, Status, command, open_config, option, show
from trials.errors import SettingError

if TYPE_CHECKING:
    from orchestrator.retraining.decision import Result

Force = Annotated[bool, option("--force", None, "Run even if nothing has changed since the last attempt.")]


def retrain(
    config: Config, overrides: Overrides = None, force: Force = False, as_json: AsJson = False
) -> None:
    """Sweep, compare the winner with the champion, and promote it if it is better."""
    from orchestrator.notifying.notifier import notifying

    with (
        command(next_step="run it again") as (terminal, signals),
        notifying("Retraining", config, overrides or (), terminal, signals) as notifier,
        open_config(config, overrides) as loaded,
    ):
        notifier.on_loaded(loaded)
        from orchestrator.retraining.held_out import with_held_out_data
        from orchestrator.retraining.job import Retrainer
        from orchestrator.retraining.lock import locked_registry, model_name
        from trials.worker import fork_server

        loaded, job = with_held_out_data(loaded), Retrainer
        if loaded.catalog.custom_trainer:  # This imports Ray, which a built-in task may not need.
            from orchestrator.retraining.custom.job import CustomRetrainer

            job = CustomRetrainer
        rules, uri = loaded.config.retrain, loaded.config.mlflow.tracking_uri
        name = model_name(rules, loaded.config.name)
        with (
            fork_server.opened(),
            locked_registry(name, rules.alias, uri, loaded.config.output_dir) as registry,
        ):
            result, failure = job(loaded, registry, terminal, signals).run(force)
            notifier.on_decision(result.as_data(), registry.subject, failure)
        show(terminal, _lines(result, registry.subject), result.as_data(), as_json)
    if failure == "interrupted" and signals.received:
        raise typer.Exit(128 + signals.received)
    if failure:
        raise typer.Exit(Status.NO_MODEL if failure == "no model" else Status.FAILURE)


def rollback(config: Config, overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Move the alias back to the previous champion."""
    from orchestrator.notifying.notifier import notifying

    with (
        command("run it again") as (terminal, signals),
        notifying("Rollback", config, overrides or (), terminal, signals) as notifier,
        open_config(config, overrides, locations_only=True) as loaded,
    ):
        notifier.on_loaded(loaded)
        from orchestrator.config.uris import database_file
        from orchestrator.retraining.load_check import LoadCheck
        from orchestrator.retraining.lock import locked_registry, model_name
        from orchestrator.retraining.rollback import roll_back

        rules, mlflow, output_dir = loaded.config.retrain, loaded.config.mlflow, loaded.config.output_dir
        name, database = model_name(rules, loaded.config.name), database_file(mlflow.tracking_uri)
        if database and not database.exists():
            problem = f"there is no registry at {database}. Run `retrain` first"
            raise SettingError("mlflow.tracking_uri", problem)
        with locked_registry(name, rules.alias, mlflow.tracking_uri, output_dir) as registry:
            result = roll_back(
                registry, mlflow.experiment, output_dir, LoadCheck.of_config(config, overrides or ())
            )
            notifier.on_decision(result.as_data(), registry.subject)
        show(terminal, _lines(result, registry.subject), result.as_data(), as_json)


def _lines(result: "Result", subject: str) -> list[str]:
    decision = result.decision.replace("_", " ").capitalize()
    alias_state = f"is version {result.version}" if result.version else "does not exist yet"
    return [f"{decision}: {result.reason}.", f"models:/{subject} {alias_state}."]
