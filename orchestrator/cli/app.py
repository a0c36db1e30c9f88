"""Registers the commands with Typer."""

import typer

from orchestrator.cli import convert, history, predict, report, retrain, selftest, sweep, validate

app = typer.Typer(
    help="Hyperparameter sweeps in which running out of memory never changes the experiment.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    sweep.sweep,
    validate.validate,
    sweep.plan,
    sweep.status,
    history.history,
    report.report,
    report.ui,
    sweep.sync,
    retrain.retrain,
    retrain.rollback,
    predict.predict,
    convert.convert,
    validate.schema,
    selftest.selftest,
):
    app.command()(command)
