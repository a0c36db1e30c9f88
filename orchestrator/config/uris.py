"""Checks MLflow tracking URIs, and hides the secrets that URIs and settings may hold."""

import re
from pathlib import Path
from typing import Any

from orchestrator.config.dotted_keys import map_values
from orchestrator.config.paths import absolute_path

_SQLITE = "sqlite:///"
# It matches up to the last @, because people leave @, / and # in a password unescaped.
_PASSWORD = re.compile(r"^((?:[^/@]*://)?+[^:/]*:).*@", re.DOTALL)
_SECRET_OPTION = re.compile(r"((?:password|passwd|pwd|token|secret)(?:=|%3D))[^&;]*", re.IGNORECASE)
_SECRET_KEY = re.compile(
    r"(^|[._])(password|secret|api_key)$|(^|\.|hf_|auth_|access_|api_)token$", re.IGNORECASE
)
_URI = re.compile(r"[\w+]+://\S+")
_SERVICE = re.compile(r"[a-z][a-z0-9+._-]*://.+|databricks(-uc)?|arn:.+", re.IGNORECASE)


def redact_uri(uri: str) -> str:
    """Returns the URI with `***` in place of its password."""
    return _SECRET_OPTION.sub(r"\1***", _PASSWORD.sub(r"\1***@", uri))


def redact_text(text: str) -> str:
    return _URI.sub(lambda uri: redact_uri(uri[0]), text)


def without_secrets(settings: Any, key: str = "") -> Any:
    """Returns settings that may be stored and shown: no passwords in URIs, and no values such as `token`."""

    def redact(value: Any, key: str) -> Any:
        return (
            value if not isinstance(value, str) else "***" if _SECRET_KEY.search(key) else redact_text(value)
        )

    return map_values(redact, settings, key)


def sqlite_uri(database: Path) -> str:
    return f"{_SQLITE}{database}"


def database_file(uri: str) -> Path | None:
    return Path(uri.removeprefix(_SQLITE).partition("?")[0]) if uri.startswith(_SQLITE) else None


def tracking_uri(uri: str, folder: Path) -> str:
    """Makes an SQLite path absolute. Raises ValueError for a store that a sweep cannot use."""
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
