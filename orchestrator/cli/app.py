"""The command line."""

import typer

from orchestrator.cli import checking, sweeping

app = typer.Typer(
    help="Hyperparameter sweeps in which running out of memory never changes the experiment.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (sweeping.sweep, checking.validate, sweeping.status, sweeping.sync, checking.schema):
    app.command()(command)
