"""wandb is no dependency, so a stand-in behaves as its disabled run does."""

import importlib
import os
import sys

import pytest

from trials.training.script.wandb_config import wandb_config

STAND_IN = """
import os, types, yaml

class Config:
    def __init__(self):
        self.data, self.locked = {"from_file": 0}, set()
    def __getitem__(self, name):
        return self.data[name]
    def __getattr__(self, name):
        return self[name]
    def __contains__(self, name):
        return name in self.data
    def __repr__(self):
        return str(dict(self))
    def keys(self):
        return list(self.data)
    def items(self):
        return list(self.data.items())
    def get(self, *args):
        return self.data.get(*args)
    def update(self, new, allow_val_change=False):
        for name in new.keys() - self.locked:
            assert allow_val_change or self.data.get(name, new[name]) == new[name]
            self.data[name] = new[name]
    def update_locked(self, new, user):
        self.data |= new
        self.locked |= set(new)

helper = types.SimpleNamespace(parse_config=dict)

def init(config=None):
    with open(os.environ["WANDB_SWEEP_PARAM_PATH"]) as file:
        swept = {name: entry["value"] for name, entry in yaml.safe_load(file).items()}
    run = types.SimpleNamespace(config=Config(), swept=swept)
    run.config.update((config or {}) | swept)
    return run
"""
VALUES = {"rate": 1e-5, "mode": "no", "from_file": 1, "optimizer": {"beta": 0.5}, "model": {"depth": 3}}


@pytest.fixture(autouse=True)
def libraries(tmp_path, monkeypatch):
    (tmp_path / "libraries").mkdir()
    monkeypatch.syspath_prepend(tmp_path / "libraries")
    monkeypatch.delitem(sys.modules, "wandb", raising=False)
    (tmp_path / "libraries/wandb.py").write_text(STAND_IN)
    yield tmp_path / "libraries"
    sys.modules.pop("wandb", None)


@pytest.mark.parametrize("is_imported", [False, True])
def test_the_trials_values_win_over_defaults_and_later_updates(tmp_path, is_imported):
    if is_imported:
        importlib.import_module("wandb")
    finders = list(sys.meta_path)
    with wandb_config(VALUES, tmp_path / "job", lambda name: None):
        assert ("wandb" in sys.modules) == is_imported
        from wandb import init

        run = init(config={"rate": 0.1, "epochs": 2, "optimizer": {"beta": 0.9, "eps": 1}, "model.depth": 1})
        run.config.update({"rate": 3})
        assert run.swept == VALUES
        merged = {"epochs": 2, "optimizer": {"beta": 0.5, "eps": 1}, "model.depth": 3}
        assert dict(run.config) == VALUES | merged
    assert sys.modules["wandb"].init is not init
    assert (sys.meta_path, os.environ.get("WANDB_SWEEP_PARAM_PATH")) == (finders, None)


@pytest.mark.parametrize(
    ("use", "names"),
    [
        (repr, set()),
        (lambda config: config.get("other", 1), set()),
        (lambda config: config.rate, {"rate"}),
        (lambda config: config.get("optimizer"), {"optimizer.beta"}),
        (lambda config: config["model.depth"], {"model.depth"}),
        (lambda config: config.items(), {"rate", "mode", "from_file", "optimizer.beta", "model.depth"}),
    ],
)
def test_only_what_the_script_reads_counts_as_read(tmp_path, use, names):
    read = set()
    with wandb_config(VALUES, tmp_path, read.add):
        use(importlib.import_module("wandb").init().config)
    assert read == names


def test_a_folder_of_logs_is_not_taken_for_the_library(tmp_path, libraries):
    (libraries / "wandb.py").unlink()
    (libraries / "wandb").mkdir()
    importlib.invalidate_caches()
    importlib.import_module("wandb")
    with wandb_config(VALUES, tmp_path, print):
        assert not hasattr(sys.modules["wandb"], "init")
