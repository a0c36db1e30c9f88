"""The command line."""

import typer

from orchestrator.cli import checking, comparing, predicting, retraining, sweeping

app = typer.Typer(
    help="Hyperparameter sweeps in which running out of memory never changes the experiment.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    sweeping.sweep,
    checking.validate,
    sweeping.plan,
    sweeping.status,
    comparing.report,
    comparing.ui,
    sweeping.sync,
    retraining.retrain,
    retraining.rollback,
    predicting.predict,
    checking.schema,
):
    app.command()(command)
