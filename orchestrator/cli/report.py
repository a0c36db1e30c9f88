"""Defines `report` and `ui`, the commands that compare a sweep's trials."""

import contextlib
from pathlib import Path
from typing import Annotated

from orchestrator.api.commands import find_sweep
from orchestrator.cli.common import Config, Overrides, command, open_config, option
from orchestrator.signals import Interrupted
from trials.errors import InputError, SettingError

Output = Annotated[Path | None, option("--output", "FILE", "By default report.html in the sweep's folder.")]
Port = Annotated[int, option("--port", "N", "The port on 127.0.0.1. 0 takes a free one.", min=0, max=65535)]


def report(config: Config, overrides: Overrides = None, output: Output = None) -> None:
    """Write the latest sweep's report, as one HTML file that works offline."""
    with command() as (terminal, _), open_config(config, overrides, locations_only=True) as loaded:
        from orchestrator.ledger.reader import current_state
        from orchestrator.report.page.document import FILE_NAME, report_html

        folder = find_sweep(loaded)
        path = (output or folder.path / FILE_NAME).absolute()
        text = report_html(current_state(folder), folder)
        try:
            if not path.parent.exists():
                path.parent.mkdir(parents=True)
            path.write_text(text, encoding="utf-8")
        except OSError as error:
            problem = f"cannot write {path}: {error.strerror}. Name another file with --output"
            raise InputError(problem) from None
        terminal.result(str(path))


def ui(config: Config, overrides: Overrides = None, port: Port = 5000) -> None:
    """Serve the MLflow UI on the config's store, on loopback."""
    with command() as (terminal, _), open_config(config, overrides, locations_only=True) as loaded:
        from orchestrator.config.uris import database_file, redact_uri
        from orchestrator.ledger.event_log import read_state
        from orchestrator.ledger.sweep_dir import SweepFolder
        from orchestrator.report.formatting import experiment_url, is_server
        from orchestrator.tracking import ui as mlflow_ui
        from orchestrator.tracking.connection import artifact_root

        mlflow, output_dir = loaded.config.mlflow, loaded.config.output_dir
        if is_server(uri := mlflow.tracking_uri):
            # The latest ledger has the experiment's id, so no call to the server is needed.
            folders = SweepFolder.newest_first(output_dir, loaded.config.name)
            state = read_state(folders[0].ledger) if folders else None
            is_there = state and state.config["mlflow"] == loaded.resolved()["mlflow"]
            terminal.say("The runs are on a tracking server, which has a UI of its own:")
            terminal.result(experiment_url(uri, state.experiment_id if state and is_there else None))
            return
        if (artifacts := artifact_root(uri, output_dir)) is None:
            problem = f"{redact_uri(uri)} is no database that can be served from here"
            raise SettingError("mlflow.tracking_uri", f"{problem}. Open that service's own UI")
        if (database := database_file(uri)) is not None and not database.exists():
            raise InputError(f"{loaded.path}: there is no MLflow store at {database} yet. Run `sweep` first")
        with mlflow_ui.listen(port) as listener:
            experiment = mlflow_ui.find_experiment(mlflow)
            application = mlflow_ui.application(uri, artifacts)
            if experiment is None:
                terminal.warn(f"the store has no experiment {mlflow.experiment}. Run `sweep` or `sync`")
            with contextlib.suppress(Interrupted):  # This is the usual way for a server to end.
                terminal.say("MLflow is at this address, until you press Ctrl-C:")
                terminal.result(mlflow_ui.address(listener, experiment))
                mlflow_ui.serve(application, listener)
