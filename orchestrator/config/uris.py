"""Checks MLflow tracking URIs, and hides the secrets that URIs and settings may hold."""

import re
from pathlib import Path
from typing import Any

from orchestrator.config.dotted_keys import map_values
from orchestrator.config.paths import absolute_path
from trials.script_values import map_script_values

_SQLITE = "sqlite:///"
# It matches up to the last @, because people leave @, / and # in a password unescaped.
_PASSWORD = re.compile(r"^((?:[^/@]*://)?+[^:/]*:).*@", re.DOTALL)
_SECRET_OPTION = re.compile(r"((?:password|passwd|pwd|token|secret)(?:=|%3D))[^&;]*", re.IGNORECASE)
_SECRET_KEY = re.compile(
    r"(^|[._])(password|secret|api_key)$|(^|\.|hf_|auth_|access_|api_)token$", re.IGNORECASE
)
# A script's names are anyone's. Hiding too much would keep a changed `pad_token` or `text_key` from
# `--resume`, so a name that may be such a one counts only with a value that looks like a key.
_SECRET_NAME = re.compile(
    r"(^|[._-])(password|passwd|passphrase|secret|credentials|(api|access|secret|private|account)[_-]?key)"
    r"([_-]id)?$|(^|\.|(hf|hub|auth|access|api|session|bearer|github|wandb)[_-])token$",
    re.IGNORECASE,
)
_TOKEN_VARIABLE = re.compile(r"(?!(.*_)?(PAD|EOS|BOS|UNK|SEP|CLS|MASK|START|END|STOP)_TOKEN)[A-Z0-9_]+_TOKEN")
_MAYBE_SECRET_NAME = re.compile(r"(token|key|pass|auth)$", re.IGNORECASE)
_RANDOM_TEXT = re.compile(r"(?=.*\d)[\w+/=.-]*?[A-Za-z0-9]{16}[\w+/=.-]*")
_KNOWN_KEY = re.compile(r"(hf_|gh[pos]_)[A-Za-z0-9]{30,}|sk-[\w-]{30,}")
_MAX_KEY_LENGTH = 4096
_URI = re.compile(r"[\w+]+://\S+")
_SERVICE = re.compile(r"[a-z][a-z0-9+._-]*://.+|databricks(-uc)?|arn:.+", re.IGNORECASE)


def redact_uri(uri: str) -> str:
    """Returns the URI with `***` in place of its password."""
    return _SECRET_OPTION.sub(r"\1***", _PASSWORD.sub(r"\1***@", uri))


def redact_text(text: str) -> str:
    return _URI.sub(lambda uri: redact_uri(uri[0]), text)


def is_script_secret(name: str, value: Any) -> bool:
    """Says whether a script's argument or variable holds a password, a token or a key."""
    if value in (None, "", "***") or str(value).lower() in ("true", "false"):
        return False
    if _SECRET_NAME.search(name):
        return True
    if not isinstance(value, str) or len(value) > _MAX_KEY_LENGTH:
        return False
    looks_like_one = _MAYBE_SECRET_NAME.search(name) and _RANDOM_TEXT.fullmatch(value)
    is_token = _TOKEN_VARIABLE.fullmatch(name) and not value.startswith(("<", "["))  # as a tokenizer's do
    return bool(looks_like_one or is_token or _KNOWN_KEY.fullmatch(value))


def without_script_secrets(script: dict[str, Any]) -> dict[str, Any]:
    return map_script_values(lambda name, value: "***" if is_script_secret(name, value) else value, script)


def without_secrets(settings: Any, key: str = "") -> Any:
    """Returns settings that may be stored and shown: no passwords in URIs, and no values such as `token`."""

    def redact(value: Any, key: str) -> Any:
        return (
            value if not isinstance(value, str) else "***" if _SECRET_KEY.search(key) else redact_text(value)
        )

    if not key and isinstance(script := settings.get("script"), dict) and script.keys() >= {"args", "env"}:
        settings = settings | {"script": without_script_secrets(script)}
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
