"""Defines `report` and `ui`, the commands that compare a sweep's trials."""

import contextlib
from pathlib import Path
from typing import Annotated

from orchestrator.api.lookup import find_sweep, sweeps_of
from orchestrator.cli.common import Config, Overrides, SweepId, command, open_config, option
from orchestrator.signals import Interrupted
from trials.errors import InputError, SettingError

COMPARISON = "comparison.html"  # A sweep's own report keeps its name.
SweepIds = Annotated[
    list[str] | None, option("--sweep", "ID", "An id from `history`. Repeat it to compare sweeps.")
]
Output = Annotated[Path | None, option("--output", "FILE", "By default a file in the newest sweep's folder.")]
Port = Annotated[int, option("--port", "N", "The port on 127.0.0.1. 0 takes a free one.", min=0, max=65535)]


def report(
    config: Config, overrides: Overrides = None, sweep_ids: SweepIds = None, output: Output = None
) -> None:
    """Write the latest sweep's report, or that of the sweeps named, as one HTML file that works offline."""
    with command() as (terminal, _), open_config(config, overrides, locations_only=True) as loaded:
        from orchestrator.ledger.listing import newest_first
        from orchestrator.ledger.moves import Place
        from orchestrator.ledger.reader import current_state
        from orchestrator.report.page.document import FILE_NAME, comparison_html, report_html

        folders = list(dict.fromkeys(find_sweep(loaded, each) for each in sweep_ids or (None,)))
        if len(folders) == 1:
            (state := current_state(folders[0])).move_to(Place.today(loaded))  # The winner's config must run.
            name, text = FILE_NAME, report_html(state, folders[0])
        else:
            name, text = COMPARISON, comparison_html(folders)
        path = (output or newest_first([each.path for each in folders])[0].path / name).absolute()
        try:
            if not path.parent.exists():
                path.parent.mkdir(parents=True)
            path.write_text(text, encoding="utf-8")
        except OSError as error:
            problem = f"cannot write {path}: {error.strerror}. Name another file with --output"
            raise InputError(problem) from None
        terminal.result(str(path))


def ui(config: Config, overrides: Overrides = None, sweep_id: SweepId = None, port: Port = 5000) -> None:
    """Serve the MLflow UI on loopback, and print the address of a sweep's trials."""
    with command() as (terminal, _), open_config(config, overrides, locations_only=True) as loaded:
        from orchestrator.config.uris import database_file, redact_uri
        from orchestrator.report.formatting import is_server
        from orchestrator.tracking import ui as mlflow_ui
        from orchestrator.tracking.addresses import Addresses, CannotShow
        from orchestrator.tracking.database import artifact_root

        mlflow, output_dir = loaded.config.mlflow, loaded.config.output_dir
        folder = next(iter(sweeps_of(loaded)), None) if sweep_id is None else find_sweep(loaded, sweep_id)
        mlflow_ui.set_environment()

        def address(server: str) -> str:
            addresses = Addresses(mlflow, server, terminal.warn)
            try:
                return addresses.of_sweep(folder) if folder else addresses.of_experiment()
            except CannotShow as error:
                if sweep_id is not None:
                    raise
                terminal.warn(str(error))  # The store's other sweeps are still worth a look.
                return addresses.of_experiment()

        if is_server(uri := mlflow.tracking_uri):
            url = address(uri)
            terminal.say("The runs are on a tracking server, which has a UI of its own:")
            terminal.result(url)
            return
        if (artifacts := artifact_root(uri, output_dir)) is None:
            problem = f"{redact_uri(uri)} is no database that can be served from here"
            raise SettingError("mlflow.tracking_uri", f"{problem}. Open that service's own UI")
        if (database := database_file(uri)) is not None and not database.exists():
            raise InputError(f"{loaded.path}: there is no MLflow store at {database} yet. Run `sweep` first")
        with mlflow_ui.listen(port) as listener:
            url = address(mlflow_ui.server_address(listener))
            application = mlflow_ui.application(uri, artifacts)
            with contextlib.suppress(Interrupted):  # This is the usual way for a server to end.
                terminal.say("MLflow is at this address, until you press Ctrl-C:")
                terminal.result(url)
                mlflow_ui.serve(application, listener)
