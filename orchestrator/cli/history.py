"""Defines `history`, the command that lists a config's sweeps."""

from orchestrator.api.lookup import no_sweep, sweeps_of
from orchestrator.cli.common import AsJson, Config, Overrides, command, open_config, show


def history(config: Config, overrides: Overrides = None, as_json: AsJson = False) -> None:
    """List the config's sweeps, newest first."""
    with command() as (terminal, _), open_config(config, overrides, locations_only=True) as loaded:
        from orchestrator.report.sweep_list import sweep_lines, sweep_row

        name = loaded.config.name
        rows = [sweep_row(folder) for folder in sweeps_of(loaded)]
        lines = sweep_lines(rows) if rows else [f"There is {no_sweep(loaded)}."]
        show(terminal, lines, {"name": name, "sweeps": rows}, as_json)
