"""Opens an MLflow store quietly, without outside calls, and with its password kept out of messages."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from orchestrator.config.uris import redact_text, redact_uri
from orchestrator.tracking.database import artifact_root, prepare_database
from orchestrator.tracking.failures.causes import diagnosed
from trials.errors import SettingError
from trials.masking.names import MASK

QUIET_ENVIRONMENT = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_MODEL_CATALOG_URI": ""}
WEIGHTS_TIMEOUT_SECONDS = 900
_TIMEOUT = "MLFLOW_HTTP_REQUEST_TIMEOUT"
_RETRIES, _WEIGHTS_RETRIES = "MLFLOW_HTTP_REQUEST_MAX_RETRIES", 3
_DATABASE_SERVERS = ("postgresql", "mysql", "mssql")
_DEFAULTS = {
    # The first retry waits only for a Retry-After. With MLflow's seven, a dead server takes four minutes.
    _RETRIES: "1",
    "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "1",
    _TIMEOUT: "20",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
}


def set_environment() -> None:
    """Keeps MLflow from outside calls here and in later processes, as in a trial whose script imports it."""
    for name, value in (QUIET_ENVIRONMENT | _DEFAULTS).items():
        os.environ.setdefault(name, value)


def import_mlflow() -> None:
    set_environment()
    import mlflow  # noqa: F401

    for name in ("mlflow", "alembic"):
        logging.getLogger(name).setLevel(logging.ERROR)


def open_client(uri: str, registry_uri: str | None = None) -> Any:
    """Opens the tracking store, which also holds the registry unless `registry_uri` names another."""
    import_mlflow()
    from mlflow import MlflowClient

    for each in {uri, registry_uri or uri}:
        prepare_database(each)
        _try_database_server(each)
    own = _with_credentials_moved(uri)
    return MlflowClient(own, registry_uri=own if registry_uri in (None, uri) else registry_uri)


def _try_database_server(uri: str) -> None:
    """MLflow would keep trying for 100 seconds, even a wrong password."""
    if uri.startswith(_DATABASE_SERVERS):
        import sqlalchemy

        sqlalchemy.create_engine(uri, poolclass=sqlalchemy.NullPool).connect().close()


def ensure_experiment(client: Any, name: str, output_dir: Path) -> Any:
    """Returns the experiment, which may be deleted. It is created if it does not exist."""
    if experiment := client.get_experiment_by_name(name):
        return experiment
    root = artifact_root(client.tracking_uri, output_dir)
    tags = {"mlflow.experimentKind": "custom_model_development"}
    # Another job may have created it in the meantime.
    unless_error("RESOURCE_ALREADY_EXISTS", client.create_experiment, name, root, tags)
    return client.get_experiment_by_name(name)


def unless_error(code: str, call: Any, *arguments: Any) -> Any:
    """Returns the call's result, or None if MLflow answers with the error `code`."""
    try:
        return call(*arguments)
    except Exception as error:
        if getattr(error, "error_code", None) != code:
            raise
        return None


@contextmanager
def moving_weights() -> Iterator[None]:
    """Sets MLflow's environment for an upload or a download of a model."""
    wanted = {
        # A server replies only once it has stored the weights.
        _TIMEOUT: str(max(int(os.environ[_TIMEOUT]), WEIGHTS_TIMEOUT_SECONDS)),
        # These repeat one file, and not the whole model.
        _RETRIES: str(max(int(os.environ[_RETRIES]), _WEIGHTS_RETRIES)),
    }
    with environment(wanted):
        yield


@contextmanager
def environment(wanted: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in wanted if name in os.environ}
    os.environ.update(wanted)
    try:
        yield
    finally:
        for name in wanted:
            os.environ.pop(name, None)
        os.environ.update(before)


def unusable_store(error: Exception, uri: str) -> SettingError:
    return SettingError("mlflow.tracking_uri", f"cannot use {redact_uri(uri)}: {with_fix(error, uri)}")


def with_fix(error: Exception, uri: str) -> str:
    fix = diagnosed(error).fix
    return described(error, uri) + (f". {fix}" if fix else "")


def described(error: Exception, uri: str) -> str:
    """Returns the error's text on one short line, without the URI's password."""
    text = redact_text(" ".join(str(error).split()))
    password = uri.partition("://")[2].rpartition("@")[0].partition(":")[2]
    for secret in filter(None, (password, unquote(password))):
        text = text.replace(secret, MASK)
    return text[:240] or type(error).__name__


def _with_credentials_moved(uri: str) -> str:
    """Moves credentials to the environment, since MLflow copies the URI into errors and addresses."""
    if not uri.startswith(("http://", "https://")) or "@" not in uri:
        return uri
    credentials, _, rest = uri.partition("://")[2].rpartition("@")
    user, _, password = credentials.partition(":")
    os.environ["MLFLOW_TRACKING_USERNAME"] = unquote(user)
    if password != MASK:  # A printed command has this, and then takes the password from the environment.
        os.environ["MLFLOW_TRACKING_PASSWORD"] = unquote(password)
    return f"{urlsplit(uri).scheme}://{rest}"
