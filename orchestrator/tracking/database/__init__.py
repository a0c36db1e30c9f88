"""Creates an SQLite store, and says where a database's artifacts go."""

import functools
import json
import re
import sqlite3
import uuid
from contextlib import closing, suppress
from pathlib import Path

from filelock import FileLock

from orchestrator.config.uris import database_file
from orchestrator.tracking.database.relocation import ARTIFACTS, relocate


def prepare_database(uri: str) -> None:
    if (database := database_file(uri)) is not None and not database.exists():
        _create_database(database)
    tidy_database(uri)


def tidy_database(uri: str) -> None:
    """Clears what a killed creation has left, and follows a move. It creates nothing and needs no MLflow."""
    if (database := database_file(uri)) is None or not database.is_file():
        return
    # Once the database exists, no process begins a draft, and none needs the lock.
    leftover = re.compile(rf"\.{re.escape(database.name)}\.(lock|[0-9a-f]{{32}}(-journal)?)")
    with suppress(OSError):  # The folder may be read-only.
        for path in database.parent.glob(".*"):
            if leftover.fullmatch(path.name):
                path.unlink(missing_ok=True)
    relocate(database)


def stored_runs(database: Path, run_ids: list[str]) -> dict[str, str] | None:
    """Returns the status of each of these runs that the store has, or None if it cannot be read."""
    if not database.exists():
        return {}
    with suppress(sqlite3.Error), closing(sqlite3.connect(database)) as connection:
        query = (
            "SELECT run_uuid, CASE lifecycle_stage WHEN 'deleted' THEN 'DELETED' ELSE status END FROM runs "
            "WHERE run_uuid IN (SELECT value FROM json_each(?))"
        )
        return dict(connection.execute(query, [json.dumps(run_ids)]))
    return None


@functools.cache
def blank_database() -> sqlite3.Connection:
    """Returns a new store. Call `import_mlflow` first.

    It is migrated in memory, since on a disk each step would wait for a sync.
    """
    from mlflow import MlflowClient

    name = "file::memory:?cache=shared"
    database, uri = sqlite3.connect(name, uri=True, check_same_thread=False), f"sqlite:///{name}&uri=true"
    MlflowClient(uri, registry_uri=uri).search_experiments()
    return database


def _create_database(path: Path) -> None:
    """Writes a temporary file, since concurrent or killed writers would leave a database unusable."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    blank = blank_database()
    try:
        with FileLock(path.with_name(f".{path.name}.lock")):
            if not path.exists():
                with closing(sqlite3.connect(temporary)) as copy:
                    blank.backup(copy)
                temporary.rename(path)
    finally:
        temporary.unlink(missing_ok=True)


def artifact_root(uri: str, output_dir: Path) -> str | None:
    """Returns where a database's artifacts go, in place of the current directory. A server has its own."""
    if not uri.startswith(("sqlite", "postgresql", "mysql", "mssql")):
        return None
    database = database_file(uri)
    return ((database.parent if database else output_dir) / ARTIFACTS).as_uri()
