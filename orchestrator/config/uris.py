"""MLflow tracking URIs."""

import re
from pathlib import Path

from orchestrator.config.paths import absolute_path

_SQLITE = "sqlite:///"
# Up to the last @, because people leave @, / and # in a password unescaped.
_PASSWORD = re.compile(r"^((?:[^/@]*://)?+[^:/]*:).*@", re.DOTALL)
_SECRET_OPTION = re.compile(r"((?:password|passwd|pwd|token|secret)(?:=|%3D))[^&;]*", re.IGNORECASE)
_SERVICE = re.compile(r"[a-z][a-z0-9+._-]*://.+|databricks(-uc)?|arn:.+", re.IGNORECASE)


def redact_uri(uri: str) -> str:
    """The URI with `***` in place of its password."""
    return _SECRET_OPTION.sub(r"\1***", _PASSWORD.sub(r"\1***@", uri))


def sqlite_uri(database: Path) -> str:
    return f"{_SQLITE}{database}"


def tracking_uri(uri: str, folder: Path) -> str:
    """The URI with any SQLite path made absolute. Raises ValueError for a store that a sweep cannot use."""
    if uri.startswith("sqlite:"):
        database, mark, options = uri.removeprefix(_SQLITE).partition("?")
        if not uri.startswith(_SQLITE) or database in ("", ":memory:"):
            raise ValueError(
                f"{redact_uri(uri)!r} names no database file. "
                "Write sqlite:///mlflow.db, with a fourth slash for an absolute path"
            )
        return sqlite_uri(absolute_path(database, folder)) + mark + options
    if uri.lower().startswith("file:") or not _SERVICE.fullmatch(uri):
        raise ValueError(
            f"{redact_uri(uri)!r} would be a file store, which MLflow no longer supports. "
            "Use a database such as sqlite:///mlflow.db, or a server such as http://localhost:5000"
        )
    return uri
