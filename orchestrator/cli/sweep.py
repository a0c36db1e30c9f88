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
        from orchestrator.config.loader import load_config
        from trials.worker import fork_server

        loaded = load_config(config, overrides or ())

        with fork_server.opened():
            from orchestrator.sweep.driver import run_sweep
            from orchestrator.sweep.resume import sweep_to_resume

            resumed = sweep_to_resume(loaded) if resume else None
            if resume and resumed is None:
                terminal.say("There is no sweep to resume, so a new one starts.")
            summary = run_sweep(loaded, terminal, signals, resumed)
        _show(terminal, summary, as_json, config, overrides)
    if summary["status"] == "interrupted":
        raise typer.Exit(128 + signals.received if signals.received else Status.FAILURE)
    if summary["best"] is None:
        raise typer.Exit(Status.NO_MODEL)


def plan(config: Config, overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Measure what fits, what would collapse and how long the sweep would take, without training."""
    with command() as (terminal, signals):
        from orchestrator.config.loader import load_config
        from trials.worker import fork_server

        loaded = load_config(config, overrides or ())

        with fork_server.opened():
            from orchestrator.ledger.summary import as_json as to_json
            from orchestrator.report.plan import plan_lines
            from orchestrator.sweep.dry_run import make_plan

            made = make_plan(loaded, terminal, signals)
        (terminal.say if as_json else terminal.result)("\n".join(plan_lines(made)))
        if as_json:
            terminal.result(to_json(made).rstrip())
    if not any(each["outcome"] in ("fits", "splits", "shrinks") for each in made["settings"]):
        raise typer.Exit(Status.NO_MODEL)


def status(config: Config, overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Show the config's latest sweep, running or ended."""
    with command() as (terminal, _):
        from orchestrator.config.loader import load_config
        from orchestrator.ledger.reader import current_state, latest_folder
        from orchestrator.ledger.summary import summarise

        folder = latest_folder(load_config(config, overrides or (), locations_only=True))
        _show(terminal, summarise(current_state(folder), folder), as_json, config, overrides)


def sync(config: Config, overrides: Overrides = None) -> None:
    """Send MLflow the records that the config's sweeps could not deliver."""
    with command() as (terminal, _):
        from orchestrator.config.loader import load_config
        from orchestrator.tracking.sync import sync_sweeps

        has_all_arrived = sync_sweeps(
            load_config(config, overrides or (), locations_only=True), terminal.warn
        )
        if not has_all_arrived:
            raise typer.Exit(Status.FAILURE)
        terminal.result("MLflow has all the records of the sweeps that have ended.")


def _show(
    terminal: "Terminal", summary: dict[str, Any], as_json: bool, config: Config, overrides: Overrides
) -> None:
    from orchestrator.ledger.summary import as_json as to_json
    from orchestrator.report.final_summary import closing_lines

    (terminal.say if as_json else terminal.result)("\n".join(closing_lines(summary, config, overrides or ())))
    if as_json:
        terminal.result(to_json(summary).rstrip())
