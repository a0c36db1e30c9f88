"""Serves MLflow's UI on loopback. It runs in this process, so no end of it can leave a server behind."""

import errno
import os
import socket
import sys
import warnings
from typing import Any

from orchestrator.config.loader import LoadedConfig
from orchestrator.config.uris import redact_uri
from orchestrator.ledger.event_log import read_state
from orchestrator.ledger.sweep_dir import SweepFolder
from orchestrator.report.formatting import experiment_url
from orchestrator.tracking.connection import (
    QUIET_ENVIRONMENT,
    artifact_root,
    database_file,
    described,
    open_client,
)
from orchestrator.tracking.saved_view import VIEW, VIEW_TAG
from trials.errors import InputError

HOST = "127.0.0.1"
SECONDS_TO_STOP = 3  # for the requests under way


def latest_experiment_id(loaded: LoadedConfig) -> str | None:
    """As the latest sweep noted it, which takes no call to a server."""
    config = loaded.config
    for folder in SweepFolder.newest_first(config.output_dir, config.name)[:1]:
        state = read_state(folder.ledger)
        if state.config["mlflow"] == loaded.resolved()["mlflow"]:
            return state.experiment_id
    return None


def check_store(loaded: LoadedConfig) -> None:
    uri = loaded.config.mlflow.tracking_uri
    if artifact_root(uri, loaded.config.output_dir) is None:
        message = f"{redact_uri(uri)} is no database that can be served from here. Open that service's own UI"
        raise loaded.error("mlflow.tracking_uri", message)
    if (database := database_file(uri)) is not None and not database.exists():
        raise InputError(f"{loaded.path}: there is no MLflow store at {database} yet. Run `sweep` first")


def listen(port: int) -> socket.socket:
    """A browser that comes before the server is ready waits in this socket's queue."""
    try:
        return socket.create_server((HOST, port))
    except OSError as error:
        reason = "it is in use" if error.errno == errno.EADDRINUSE else os.strerror(error.errno or 0)
        raise InputError(
            f"--port: cannot listen on {HOST}:{port}: {reason}. Give another, or --port 0 for any free one"
        ) from None


def find_experiment(loaded: LoadedConfig) -> Any:
    """None if the store does not hold it."""
    uri = loaded.config.mlflow.tracking_uri
    os.environ.update(QUIET_ENVIRONMENT, MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false")
    try:
        experiment = open_client(uri).get_experiment_by_name(loaded.config.mlflow.experiment)
    except Exception as error:
        message = f"cannot use {redact_uri(uri)}: {described(error, uri)}"
        raise loaded.error("mlflow.tracking_uri", message) from None
    return experiment if experiment and experiment.lifecycle_stage != "deleted" else None


def address(listener: socket.socket, experiment: Any) -> str:
    url = experiment_url(
        f"http://{HOST}:{listener.getsockname()[1]}", experiment and experiment.experiment_id
    )
    return f"{url}&viewStateShareKey={VIEW}" if experiment and VIEW_TAG in experiment.tags else url


def application(loaded: LoadedConfig) -> Any:
    """What `mlflow server` sets up for each of its workers."""
    import uvicorn  # noqa: F401  MLflow guards the Host and Origin headers only once a server is imported

    # Each search tries to import this optional plugin, and a request that finds it half imported fails.
    sys.modules["mlflow.server.auth"] = None  # type: ignore[assignment]
    with warnings.catch_warnings(action="ignore"):  # of what MLflow's own libraries have deprecated
        from mlflow.server.fastapi_app import app
        from mlflow.server.handlers import initialize_backend_stores

    uri = loaded.config.mlflow.tracking_uri
    initialize_backend_stores(uri, uri, artifact_root(uri, loaded.config.output_dir))
    return app


def serve(app: Any, listener: socket.socket) -> None:
    """Until SIGINT or SIGTERM, which it raises again when it has stopped."""
    import uvicorn

    # The application's own start-up only tidies after MLflow's assistant and job runners.
    options = uvicorn.Config(
        app, lifespan="off", log_level="error", timeout_graceful_shutdown=SECONDS_TO_STOP
    )
    uvicorn.Server(options).run([listener])
