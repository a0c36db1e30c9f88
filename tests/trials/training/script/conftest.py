import json

import pytest

from tests.trials.training.script.support import make_spec, run


@pytest.fixture
def told(tmp_path, monkeypatch):
    """Returns what the scripts have passed to `tell`."""
    file = tmp_path / "told.jsonl"
    file.touch()
    monkeypatch.setenv("TOLD", str(file))
    return lambda: [json.loads(line) for line in file.read_text().splitlines()]


@pytest.fixture
def script(new_folder, told):
    """Runs a script's text as a trial."""

    def script(text, training=None, expect="completed", **keywords):
        return run(make_spec(new_folder(), text, training, **keywords), expect)

    return script
