import gc
import os
import sys
from pathlib import Path
from unittest import mock

import pytest

# Tiny models gain nothing from threads, and lose much when the cores are shared.
os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keeps the garbage collector off the libraries, as they are imported and at each out-of-memory error."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(autouse=True)
def earlier_objects_are_frozen():
    """Every OOM collects garbage, which need not walk what earlier tests have left alive."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True, scope="session")
def no_wait_for_the_disk():
    """A ledger syncs each event, which only a power cut could show. The commands' processes still do."""
    with mock.patch("os.fsync", lambda file: None):
        yield


@pytest.fixture(autouse=True, scope="module")
def restored_environment():
    """Keeps a file from leaving a variable to the next one, which changes from run to run."""
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture(autouse=True)
def users_modules_are_forgotten():
    """Removes the configs' folders from the import path, so that the next test imports its own script."""
    before = list(sys.path)
    yield
    for folder in set(sys.path) - set(before):
        if "site-packages" not in folder:  # Some libraries add a folder of their own.
            sys.path.remove(folder)
            for script in Path(folder).glob("*.py"):
                if getattr(sys.modules.get(script.stem), "__file__", None) == str(script):
                    del sys.modules[script.stem]


def pytest_configure(config):
    config.addinivalue_line("markers", "sqlite_only: is about the default store, so PostgreSQL leaves it out")


@pytest.fixture
def short_waits(monkeypatch):
    """Shortens the waits between tries of a call to MLflow, and the time after which they are given up."""
    for name, seconds in {
        "failures.retries.FIRST_WAIT": 0.01,
        "failures.retries.LONGEST_WAIT": 0.05,
        "failures.retries.PATIENCE_SECONDS": 0.5,
        "writer.PATIENCE_SECONDS": 0.5,
        "write_check.RETRY_SECONDS": 0.5,
    }.items():
        monkeypatch.setattr(f"orchestrator.tracking.{name}", seconds)
