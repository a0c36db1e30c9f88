"""Points an SQLite store that was moved or copied at the artifacts that came along with it.

MLflow stores absolute locations, and its API cannot change them.
"""

import os
import sqlite3
from contextlib import closing
from pathlib import Path
from urllib.parse import unquote

from orchestrator.ledger.moves import beside

ARTIFACTS = "mlflow-artifacts"
BUSY_SECONDS = 60
# Each is a table, its column of locations, and the rows that have one.
_LOCATIONS = (
    ("experiments", "artifact_location", "1"),
    ("runs", "artifact_uri", "1"),
    ("logged_models", "artifact_location", "1"),
    ("model_versions", "source", "1"),
    ("model_versions", "storage_location", "1"),
    ("trace_tags", "value", "key = 'mlflow.artifactLocation'"),
    ("tags", "value", "key = 'sweep.directory'"),
)
_RUNS = (
    "SELECT runs.run_uuid, tags.value FROM runs JOIN experiments USING (experiment_id) "
    "LEFT JOIN tags ON tags.run_uuid = runs.run_uuid AND key = 'sweep.directory' WHERE artifact_location = ?"
)
_FILE = "file://"
# MLflow reports a file that is no store of its own. Nothing can write to the old place through the others.
_LEFT_AS_IT_IS = (sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_READONLY)


def relocate(database: Path) -> None:
    """Rewrites the locations in one transaction. A store that has not moved is only read."""
    try:
        with closing(sqlite3.connect(database, BUSY_SECONDS, isolation_level=None)) as connection:
            if "experiments" in _tables(connection) and _moves(connection, database):
                connection.execute("BEGIN IMMEDIATE")  # Another job may have done it in the meantime.
                _rewrite(connection, _moves(connection, database))
                connection.execute("COMMIT")
    except sqlite3.DatabaseError as error:
        if error.sqlite_errorcode & 0xFF not in _LEFT_AS_IT_IS:
            raise


def _moves(connection: sqlite3.Connection, database: Path) -> dict[Path, Path]:
    """Returns today's place of each folder that has moved with the database."""
    here, moves = database.parent, {}
    texts = (text for (text,) in connection.execute("SELECT DISTINCT artifact_location FROM experiments"))
    roots = {text: path for text in texts if (path := _path(text))}
    for text, root in roots.items():
        old = root.parent
        if root.name != ARTIFACTS or old == here or not _has_come_along(connection, text, old, here):
            continue
        # The same file may be reached through a link, and then nothing has moved.
        if os.path.exists(old / database.name) and database.samefile(old / database.name):  # noqa: PTH110
            continue
        moves[old] = here
        for other, path in roots.items():  # The user's own location may lie elsewhere in the project.
            now = Path(beside(path, old, here))
            if not path.is_relative_to(old) and now != path and _has_files(connection, other, now):
                moves[path] = now
    return moves


def _has_come_along(connection: sqlite3.Connection, root: str, old: Path, here: Path) -> bool:
    """Tells a moved folder from a database that was moved alone, and from a location of the user's own."""
    if _has_files(connection, root, here / ARTIFACTS):
        return True
    if sweeps := [Path(each) for _, each in connection.execute(_RUNS, [root]) if each]:
        return any(now != each and now.is_dir() for each in sweeps if (now := Path(beside(each, old, here))))
    # No sweep has run yet, but `retrain` makes its experiment first.
    query = "SELECT 1 FROM experiments WHERE artifact_location = ? AND name LIKE '% decisions'"
    return connection.execute(query, [root]).fetchone() is not None


def _has_files(connection: sqlite3.Connection, root: str, folder: Path) -> bool:
    names = {each.name for each in folder.glob("*")}
    return bool(names) and any(run_id in names for run_id, _ in connection.execute(_RUNS, [root]).fetchall())


def _rewrite(connection: sqlite3.Connection, moves: dict[Path, Path]) -> None:
    known = {new: new for new in moves.values()} | moves  # The new folder may lie inside the old one.

    def moved(text: str | None) -> str | None:
        path = _path(text)
        old = path and next((each for each in (path, *path.parents) if each in known), None)
        if path is None or old is None or known[old] == old or _has_stayed(path, old, known[old]):
            return text
        new = known[old] / path.relative_to(old)
        return new.as_uri() if str(text).startswith(_FILE) else str(new)

    connection.create_function("moved", 1, moved)
    tables = _tables(connection)
    for table, column, rows in _LOCATIONS:
        if table in tables:
            changed = f"{rows} AND moved({column}) != {column}"
            connection.execute(f"UPDATE {table} SET {column} = moved({column}) WHERE {changed}")


def _has_stayed(path: Path, old: Path, new: Path) -> bool:
    """The store may have been taken out of a folder that holds other things, such as a user's `mlruns`."""
    inside = path.relative_to(old)
    return not inside.is_relative_to(ARTIFACTS) and any(
        os.path.exists(old / each) and not os.path.exists(new / each)  # noqa: PTH110
        for each in (inside, *inside.parents)
    )


def _tables(connection: sqlite3.Connection) -> set[str]:
    return {name for (name,) in connection.execute("SELECT name FROM sqlite_master")}


def _path(location: str | None) -> Path | None:
    """Returns None for a location that is not on this machine."""
    if location and location.startswith(f"{_FILE}/"):
        return Path(unquote(location.removeprefix(_FILE), errors="surrogateescape"))
    return Path(location) if location and location.startswith("/") else None
