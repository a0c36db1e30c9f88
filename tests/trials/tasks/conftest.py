from functools import cache

import pytest

from tests.trials.tasks.support import MODEL_OF, make_spec, save_model


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    return cache(lambda kind: save_model(kind, tmp_path_factory.mktemp(kind)))


@pytest.fixture
def spec_for(tmp_path, model_folder):
    def spec_for(task, *overrides, kind=None, **rows):
        model = model_folder(kind or MODEL_OF.get(task, "bert"))
        return make_spec(tmp_path / "trial", task, model, *overrides, **rows)

    return spec_for
