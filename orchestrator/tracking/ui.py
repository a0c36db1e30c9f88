"""Serves MLflow's UI on loopback. It runs in this process, so no server is ever left behind."""

import errno
import os
import socket
import sys
import warnings
from typing import Any

from orchestrator.tracking.connection import QUIET_ENVIRONMENT
from trials.errors import InputError

HOST = "127.0.0.1"
STOP_TIMEOUT = 3  # seconds for the requests in progress


def set_environment() -> None:
    """Turns off MLflow's outside calls and job runners. It must come before MLflow is imported."""
    os.environ.update(QUIET_ENVIRONMENT, MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false")


def listen(port: int) -> socket.socket:
    """Opens the socket early, so that a browser waits in its queue until the server is ready."""
    try:
        return socket.create_server((HOST, port))
    except OSError as error:
        reason = "it is in use" if error.errno == errno.EADDRINUSE else os.strerror(error.errno or 0)
        raise InputError(
            f"--port: cannot listen on {HOST}:{port}: {reason}. Give another, or --port 0 for any free one"
        ) from None


def server_address(listener: socket.socket) -> str:
    return f"http://{HOST}:{listener.getsockname()[1]}"


def application(uri: str, artifact_root: str) -> Any:
    """Returns MLflow's web application, set up as `mlflow server` does for each of its workers."""
    import uvicorn  # noqa: F401  MLflow guards the Host and Origin headers only once a server is imported

    # Each search tries to import this optional plugin, and a request that finds it half imported fails.
    sys.modules["mlflow.server.auth"] = None  # type: ignore[assignment]
    with warnings.catch_warnings(action="ignore"):  # MLflow's own dependencies warn of deprecations.
        from mlflow.server.fastapi_app import app
        from mlflow.server.handlers import initialize_backend_stores

    initialize_backend_stores(uri, uri, artifact_root)
    return app


def serve(app: Any, listener: socket.socket) -> None:
    """Serves until SIGINT or SIGTERM, and raises that signal again once it has stopped."""
    import uvicorn

    # The application's own start-up only tidies after MLflow's assistant and job runners.
    options = uvicorn.Config(app, lifespan="off", log_level="error", timeout_graceful_shutdown=STOP_TIMEOUT)
    uvicorn.Server(options).run([listener])
