import gc
import os
import sys
from pathlib import Path
from unittest import mock

import pytest

# Tiny models gain nothing from threads, and lose much when the cores are shared.
os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_collection_finish():
    # Every OOM collects garbage, which need not walk the imported libraries each time.
    gc.freeze()


@pytest.fixture(autouse=True, scope="module")
def environment_of_its_own():
    """Which files share a worker changes from run to run, so none may leave a variable to the next."""
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture(autouse=True)
def users_modules_are_forgotten():
    """A config's folder joins the import path, and a script reads its settings as it is imported."""
    before = list(sys.path)
    yield
    for folder in set(sys.path) - set(before):
        if "site-packages" not in folder:  # some libraries add a folder of their own
            sys.path.remove(folder)
            for script in Path(folder).glob("*.py"):
                if getattr(sys.modules.get(script.stem), "__file__", None) == str(script):
                    del sys.modules[script.stem]
