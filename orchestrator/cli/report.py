"""Defines `report` and `ui`, the commands that compare a sweep's trials."""

import contextlib
from pathlib import Path
from typing import Annotated

import typer

from orchestrator.cli.common import Config, Overrides, command, latest_sweep, open_config
from trials.errors import InputError

Output = Annotated[
    Path | None,
    typer.Option("--output", metavar="FILE", help="By default report.html in the sweep's folder."),
]
Port = Annotated[
    int,
    typer.Option("--port", metavar="N", min=0, max=65535, help="The port on 127.0.0.1. 0 takes a free one."),
]


def report(config: Config, overrides: Overrides = None, output: Output = None) -> None:
    """Write the latest sweep's report, as one HTML file that works offline."""
    with command() as (terminal, _), open_config(config, overrides, locations_only=True) as loaded:
        from orchestrator.ledger.reader import current_state
        from orchestrator.report.page.document import FILE_NAME, report_html

        folder = latest_sweep(loaded)
        path = (output or folder.path / FILE_NAME).absolute()
        text = report_html(current_state(folder), folder)
        try:
            if not path.parent.exists():
                path.parent.mkdir(parents=True)
            path.write_text(text, encoding="utf-8")
        except OSError as error:
            raise InputError(
                f"cannot write {path}: {error.strerror}. Name another file with --output"
            ) from None
        terminal.result(str(path))


def ui(config: Config, overrides: Overrides = None, port: Port = 5000) -> None:
    """Serve the MLflow UI on the config's store, on loopback."""
    with command() as (terminal, _), open_config(config, overrides, locations_only=True) as loaded:
        from orchestrator.report.formatting import experiment_url, is_server
        from orchestrator.signals import Interrupted
        from orchestrator.tracking import ui as mlflow_ui

        if is_server(uri := loaded.config.mlflow.tracking_uri):
            terminal.say("The runs are on a tracking server, which has a UI of its own:")
            terminal.result(experiment_url(uri, mlflow_ui.latest_experiment_id(loaded)))
            return
        mlflow_ui.check_store(loaded)
        with mlflow_ui.listen(port) as listener:
            experiment = mlflow_ui.find_experiment(loaded)
            application = mlflow_ui.application(loaded)
            if experiment is None:
                terminal.warn(
                    f"the store has no experiment {loaded.config.mlflow.experiment}. Run `sweep` or `sync`"
                )
            with contextlib.suppress(Interrupted):  # the usual way for a server to end
                terminal.say("MLflow is at this address, until you press Ctrl-C:")
                terminal.result(mlflow_ui.address(listener, experiment))
                mlflow_ui.serve(application, listener)
