"""The commands that run a sweep and look after it."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from orchestrator.cli.common import AsJson, Config, Overrides, Status, command

if TYPE_CHECKING:
    from orchestrator.report.terminal import Terminal

Resume = Annotated[bool, typer.Option("--resume", help="Continue the config's latest unfinished sweep.")]


def sweep(
    config: Config, overrides: Overrides = None, resume: Resume = False, as_json: AsJson = False
) -> None:
    """Run a sweep."""
    with command() as (terminal, signals):
        from orchestrator.config.loading import load_config

        loaded = load_config(config, overrides or ())

        from orchestrator.sweep.driver import run_sweep

        summary = run_sweep(loaded, resume, terminal, signals)
        _show(terminal, summary, as_json)
    if summary["status"] == "interrupted":
        raise typer.Exit(128 + signals.received if signals.received else Status.FAILURE)
    if summary["best"] is None:
        raise typer.Exit(Status.NO_MODEL)


def status(config: Config, overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Show the config's latest sweep, running or ended."""
    with command() as (terminal, _):
        from orchestrator.config.loading import load_config
        from orchestrator.sweep.looking import current_state, latest_folder
        from orchestrator.sweep.summary import summarise

        folder = latest_folder(load_config(config, overrides or ()))
        _show(terminal, summarise(current_state(folder), folder), as_json)


def sync(config: Config, overrides: Overrides = None) -> None:
    """Send MLflow the records that the config's sweeps could not deliver."""
    with command() as (terminal, _):
        from orchestrator.config.loading import load_config
        from orchestrator.tracking.catching_up import catch_up

        has_all_arrived = catch_up(load_config(config, overrides or ()), terminal.warn)
        if not has_all_arrived:
            raise typer.Exit(Status.FAILURE)
        terminal.result("MLflow has all the records of the sweeps that have ended.")


def _show(terminal: "Terminal", summary: dict[str, Any], as_json: bool) -> None:
    from orchestrator.report.closing import closing_lines
    from orchestrator.sweep.summary import as_json as to_json

    (terminal.say if as_json else terminal.result)("\n".join(closing_lines(summary)))
    if as_json:
        terminal.result(to_json(summary).rstrip())
