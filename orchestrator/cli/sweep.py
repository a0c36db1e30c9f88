"""Defines `sweep`, `plan`, `status` and `sync`."""

from typing import Annotated

import typer

from orchestrator.api.commands import exit_status, swept
from orchestrator.api.lookup import find_sweep
from orchestrator.cli.common import AsJson, Config, Overrides, Status, SweepId, command, open_config, show

Resume = Annotated[bool, typer.Option("--resume", help="Continue the config's latest unfinished sweep.")]


def sweep(
    config: Config, overrides: Overrides = None, resume: Resume = False, as_json: AsJson = False
) -> None:
    """Run a sweep."""
    with (
        command() as (terminal, signals),
        swept(config, overrides or (), resume, terminal, signals) as summary,
    ):
        from orchestrator.report.final_summary import closing_lines

        show(terminal, closing_lines(summary, config, overrides or ()), summary, as_json)
    if code := exit_status(summary, signals):
        raise typer.Exit(code)


def plan(config: Config, overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Measure what fits, what would collapse and how long the sweep would take, without training."""
    with command() as (terminal, signals), open_config(config, overrides) as loaded:
        from trials.worker import fork_server

        with fork_server.opened():
            from orchestrator.report.plan import plan_lines
            from orchestrator.sweep.dry_run import make_plan

            made = make_plan(loaded, terminal, signals)
        show(terminal, plan_lines(made), made, as_json)
    if not any(each["outcome"] in ("fits", "splits", "shrinks") for each in made["settings"]):
        raise typer.Exit(Status.NO_MODEL)


def status(
    config: Config, overrides: Overrides = None, sweep_id: SweepId = None, as_json: AsJson = False
) -> None:
    """Show one of the config's sweeps, running or ended."""
    with command() as (terminal, _), open_config(config, overrides, locations_only=True) as loaded:
        from orchestrator.ledger.reader import current_status
        from orchestrator.report.final_summary import closing_lines

        summary = current_status(find_sweep(loaded, sweep_id))
        show(terminal, closing_lines(summary, config, overrides or ()), summary, as_json)


def sync(config: Config, overrides: Overrides = None) -> None:
    """Send MLflow the records that the config's sweeps could not deliver."""
    with command() as (terminal, _), open_config(config, overrides, locations_only=True) as loaded:
        from orchestrator.sweep.sync import sync_sweeps

        if not sync_sweeps(loaded, terminal.warn):
            raise typer.Exit(Status.FAILURE)
        terminal.result("MLflow has all the records of the sweeps that have ended.")
