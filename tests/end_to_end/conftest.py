import contextlib
import os

import pytest

from tests.end_to_end.support import Project

os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")


@pytest.fixture
def project(tmp_path):
    with contextlib.closing(Project(tmp_path)) as project:
        yield project


@pytest.fixture(scope="module")
def shared_project(tmp_path_factory):
    with contextlib.closing(Project(tmp_path_factory.mktemp("project"))) as project:
        yield project
