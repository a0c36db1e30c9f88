"""Delivers a played sweep to a real MLflow store."""

import os
import shutil

import pytest

from orchestrator.tracking.connection import open_client
from orchestrator.tracking.writer import Writer


def add_empty_store(folder, tmp_path_factory):
    """Copies an empty store to `folder/sweeps`. Its slow migrations run once for all tests."""
    shared = tmp_path_factory.getbasetemp()
    empty = (shared.parent if "PYTEST_XDIST_WORKER" in os.environ else shared) / "empty-mlflow.db"
    if not empty.exists():
        open_client(f"sqlite:///{empty}")
    (folder / "sweeps").mkdir()
    shutil.copy(empty, folder / "sweeps" / "mlflow.db")
    return folder


def writer_of(play, warn=pytest.fail):
    return Writer(play.loaded.config.mlflow, play.folder, play.ledger, warn, play.loaded.path)
