import pytest

from trials.batching.sizing import size_finder


def pytest_ignore_collect(collection_path, config):
    """Keeps `-m gpu` from importing the other test files, which need datasets, sklearn or hypothesis."""
    name = collection_path.name
    if config.option.markexpr == "gpu" and name.startswith("test_") and not name.startswith("test_gpu"):
        return True
    return None


@pytest.fixture(autouse=True)
def no_pause_after_an_oom(monkeypatch):
    """Injected errors do not depend on time."""
    monkeypatch.setattr(size_finder, "TRANSIENT_OOM_SECONDS", 0)
