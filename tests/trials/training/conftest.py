import itertools
import sys
from functools import cache

import pytest

from tests.trials.tasks import support as built_in
from tests.trials.training.support import make_spec, run
from trials.training.callbacks import run_metadata

# Each trial looks up the libraries' versions on disk, which takes a tenth of a tiny one's time.
cached_version = cache(run_metadata.version)


@pytest.fixture(autouse=True)
def scripts_leave_no_trace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    sys.modules.pop("my_module", None)


@pytest.fixture(autouse=True)
def quick_versions(monkeypatch):
    monkeypatch.setattr(run_metadata, "version", cached_version)


@pytest.fixture
def new_folder(tmp_path):
    numbers = itertools.count()
    return lambda: tmp_path / f"trial-{next(numbers)}"


@pytest.fixture
def trial(new_folder):
    """Runs a build function as a trial."""

    def trial(build, training=None, expect="completed", stop_at=None, **fields):
        return run(make_spec(new_folder(), build, training, **fields), stop_at, expect)

    return trial


@pytest.fixture(scope="session")
def base_model(tmp_path_factory):
    return cache(lambda kind: built_in.save_model(kind, tmp_path_factory.mktemp(kind)))


@pytest.fixture
def classifier(new_folder, base_model):
    """The spec of a built-in task: six steps, three an epoch."""

    def classifier(*overrides, model=None):
        overrides = ("training.max_steps=6", "metric=loss", *overrides)
        return built_in.make_spec(
            new_folder(), "text-classification", model or base_model("bert"), *overrides
        )

    return classifier
