"""Opens an MLflow store quietly, without outside calls, and with its password kept out of messages."""

import logging
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from filelock import FileLock

from orchestrator.config.uris import redact_text

SQLITE = "sqlite:///"
QUIET_ENVIRONMENT = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_MODEL_CATALOG_URI": ""}
WEIGHTS_TIMEOUT_SECONDS = 900
_TIMEOUT = "MLFLOW_HTTP_REQUEST_TIMEOUT"
_DEFAULTS = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",  # one call to a server that is down would take four minutes
    _TIMEOUT: "20",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
}


def open_client(uri: str) -> Any:
    for name, value in (QUIET_ENVIRONMENT | _DEFAULTS).items():
        os.environ.setdefault(name, value)
    from mlflow import MlflowClient

    for name in ("mlflow", "alembic"):
        logging.getLogger(name).setLevel(logging.ERROR)
    if (database := database_file(uri)) is not None and not database.exists():
        _create_database(database)
    uri = _with_credentials_moved(uri)
    return MlflowClient(uri, registry_uri=uri)


@contextmanager
def long_timeout() -> Iterator[None]:
    """For moving weights: a server replies only once it has stored them."""
    before = os.environ[_TIMEOUT]
    os.environ[_TIMEOUT] = str(max(int(before), WEIGHTS_TIMEOUT_SECONDS))
    try:
        yield
    finally:
        os.environ[_TIMEOUT] = before


def _create_database(path: Path) -> None:
    """MLflow's migrations leave a database unusable if two run at once, or if one is killed."""
    from mlflow import MlflowClient

    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        MlflowClient(f"{SQLITE}{draft}", registry_uri=f"{SQLITE}{draft}").search_experiments()
        with FileLock(path.with_name(f".{path.name}.lock")):
            if not path.exists():
                draft.rename(path)
    finally:
        draft.unlink(missing_ok=True)


def database_file(uri: str) -> Path | None:
    return Path(uri.removeprefix(SQLITE).partition("?")[0]) if uri.startswith(SQLITE) else None


def artifact_root(uri: str, output_dir: Path) -> str | None:
    """A server has a place of its own. Without one, MLflow would use the current directory."""
    if not uri.startswith(("sqlite", "postgresql", "mysql", "mssql")):
        return None
    database = database_file(uri)
    return ((database.parent if database else output_dir) / "mlflow-artifacts").as_uri()


def described(error: Exception, uri: str) -> str:
    text = redact_text(" ".join(str(error).split()))
    password = uri.partition("://")[2].rpartition("@")[0].partition(":")[2]
    for secret in filter(None, (password, unquote(password))):
        text = text.replace(secret, "***")
    return text[:240] or type(error).__name__


def _with_credentials_moved(uri: str) -> str:
    """MLflow quotes a server's URI in its errors, and copies it into artifact addresses."""
    if not uri.startswith(("http://", "https://")) or "@" not in uri:
        return uri
    credentials, _, rest = uri.partition("://")[2].rpartition("@")
    user, _, password = credentials.partition(":")
    os.environ["MLFLOW_TRACKING_USERNAME"], os.environ["MLFLOW_TRACKING_PASSWORD"] = (
        unquote(user),
        unquote(password),
    )
    return f"{urlsplit(uri).scheme}://{rest}"
