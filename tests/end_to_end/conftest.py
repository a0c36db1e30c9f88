import contextlib
import os
from pathlib import Path

import pytest

from tests.end_to_end.support import Project

os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
# The first test of a file waits for all the sweeps that the file shares.
TIME_LIMIT = pytest.mark.timeout(1800)


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.is_relative_to(Path(__file__).parent):
            item.add_marker(TIME_LIMIT)


@pytest.fixture
def project(tmp_path):
    with contextlib.closing(Project(tmp_path)) as project:
        yield project


@pytest.fixture(scope="module")
def shared_project(tmp_path_factory):
    with contextlib.closing(Project(tmp_path_factory.mktemp("project"))) as project:
        yield project
