import multiprocessing
import tempfile

import pytest


@pytest.fixture(autouse=True)
def forked_children(monkeypatch, tmp_path):
    """Lets a fault that a test injects reach the processes that a check starts."""
    get_context = multiprocessing.get_context
    monkeypatch.setattr(multiprocessing, "get_context", lambda method=None: get_context(method or "fork"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
