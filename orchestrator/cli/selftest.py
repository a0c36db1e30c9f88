"""Defines `selftest`."""

import typer

from orchestrator.cli.common import AsJson, Status, command, show


def selftest(as_json: AsJson = False) -> None:
    """Check and time this machine or cluster. It needs no network and no data."""
    with command(next_step="run it again") as (terminal, _):
        from orchestrator.selftest.output import as_data, table_lines
        from orchestrator.selftest.run import run_selftest

        rows, seconds = run_selftest(terminal)
        data = as_data(rows, seconds)
        show(terminal, table_lines(rows, seconds), data, as_json)
    if not data["passed"]:
        raise typer.Exit(Status.FAILURE)
