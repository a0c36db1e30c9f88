import os
import shutil
from types import SimpleNamespace
from unittest import mock

import pytest
import transformers

from tests.orchestrator.retraining.support import Project
from tests.orchestrator.tracking.support import add_empty_store
from tests.trials.tasks.support import save_model


@pytest.fixture(scope="session")
def ready_made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ready")
    model = save_model("bert", folder / "model")
    transformers.AutoModelForSequenceClassification.from_pretrained(model).save_pretrained(model)
    return add_empty_store(folder, tmp_path_factory)


@pytest.fixture
def without_bulky_artifacts(tmp_path, monkeypatch):
    """Leaves out the report and the copy of the code, which these tests store often and never read."""
    code = tmp_path / "no_code" / "__init__.py"
    code.parent.mkdir()
    code.touch()
    monkeypatch.setattr("orchestrator.tracking.models.packaging.trials", SimpleNamespace(__file__=code))
    monkeypatch.setattr("orchestrator.tracking.runs.report_html", lambda state, folder: "")


@pytest.fixture
def project(tmp_path, ready_made, without_bulky_artifacts, monkeypatch):
    with mock.patch.dict(os.environ):  # A URI's credentials are moved there.
        yield Project(shutil.copytree(ready_made, tmp_path / "project"), monkeypatch)
