"""Creates an SQLite store, and says where a database's artifacts go."""

import functools
import sqlite3
import uuid
from contextlib import closing
from pathlib import Path

from filelock import FileLock

from orchestrator.config.uris import database_file


def prepare_database(uri: str) -> None:
    if (database := database_file(uri)) is not None and not database.exists():
        _create_database(database)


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
    try:
        with closing(sqlite3.connect(temporary)) as copy:
            blank_database().backup(copy)
        with FileLock(path.with_name(f".{path.name}.lock")):
            if not path.exists():
                temporary.rename(path)
    finally:
        temporary.unlink(missing_ok=True)


def artifact_root(uri: str, output_dir: Path) -> str | None:
    """Returns where a database's artifacts go, in place of the current directory. A server has its own."""
    if not uri.startswith(("sqlite", "postgresql", "mysql", "mssql")):
        return None
    database = database_file(uri)
    return ((database.parent if database else output_dir) / "mlflow-artifacts").as_uri()
