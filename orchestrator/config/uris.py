"""Checks MLflow tracking URIs, and masks the secrets of the loaded config in URIs, texts and settings."""

import re
from pathlib import Path
from typing import Any

from orchestrator.config.paths import absolute_path
from trials.masking import known
from trials.masking.names import KNOWN_KEY, secrecy
from trials.masking.settings import masked

_SQLITE = "sqlite:///"
_SERVICE = re.compile(r"[a-z][a-z0-9+._-]*://.+|databricks(-uc)?|arn:.+", re.IGNORECASE)


def redact_uri(uri: str) -> str:
    """Returns the URI with `***` in place of its password and its tokens."""
    return without_secrets(uri, "uri")


def redact_text(text: str) -> str:
    return known.current().mask(text)


def is_script_secret(name: str, value: Any) -> bool:
    """Says whether a script's argument or variable holds a password, a token or a key, and nothing else."""
    return bool(secrecy(name, value) or (isinstance(value, str) and KNOWN_KEY.fullmatch(value)))


def without_secrets(settings: Any, key: str = "") -> Any:
    """Returns settings, or the value of `key`, as they may be stored and shown."""
    return masked(settings, known.current(), key)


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
