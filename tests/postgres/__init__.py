"""A pytest plugin that gives each test an MLflow server on PostgreSQL, in place of the default store."""

import contextlib

import pytest

from orchestrator.tracking.connection import open_client
from tests.end_to_end.support import TrackingServer, empty_database
from tests.postgres.server import Postgres


@pytest.fixture(scope="session")
def postgres():
    with contextlib.closing(Postgres().start()) as postgres:
        open_client(postgres.uri)  # This makes the tables.
        yield postgres


@pytest.fixture(scope="session")
def postgres_server(postgres, tmp_path_factory):
    server = TrackingServer(tmp_path_factory.mktemp("server"), postgres.uri)
    try:
        yield server.start().ready()
    finally:
        server.stop()


@pytest.fixture(autouse=True)
def on_postgres(postgres_server, monkeypatch):
    empty_database(postgres_server.database)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", postgres_server.uri)
