import sys

import pytest

from tests.trials.training.support import make_spec, run
from trials.records import Unread

SCRIPT = """
import copy
from transformers import TrainerCallback
from tests.trials.training.support import parts

def build(config):
    class Late(TrainerCallback):
        def on_train_end(self, *args, **kwargs):
            {late}

    {early}
    return parts(callbacks=[Late()])
"""


@pytest.fixture
def unread(tmp_path):
    def unread(own, early="pass", late="pass", stop_at=None):
        (tmp_path / "my_module.py").write_text(SCRIPT.format(early=early, late=late))
        training = {"learning_rate": 0.1, "max_steps": 2}
        spec = make_spec(tmp_path / "trial", None, training, own, code_folder=str(tmp_path))
        del sys.modules["my_module"]
        if stop_at:
            assert run(spec, stop_at).of(Unread) == []
        [found] = run(spec).of(Unread)
        return {key: found.advice[key] for key in own if key in found.advice}, set(found.named) & own.keys()

    return unread


def test_a_key_that_nothing_reads_gets_a_suggestion(unread):
    own = {"learning_rate": 1, "epochs": 1, "margn": 1, "zest": 1}
    early = 'config["training"]["learning_rate"], config.get("margin"), {"epochs": 1}'
    advice = {
        "learning_rate": "Did you mean training.learning_rate?",
        "epochs": "Did you mean training.num_train_epochs?",
        "margn": "Did you mean margin?",
        "zest": 'Read it as settings["zest"], or remove it',
    }
    assert unread(own, early) == (advice, set())


def test_a_key_may_be_read_late_or_with_its_section(unread):
    own = {"late": 1, "encoder": {"heads": 2}, "head": {"width": 2}}
    assert unread(own, 'config["encoder"], config["head.width"]', 'config["late"]') == ({}, set())


def test_a_key_under_a_condition_is_known_to_be_named(unread):
    own = {"kind": "", "gamma": 1, "focal": {"alpha": 1}, "sgd_decay": 1, "other": 1}
    early = 'config["kind"] and (config.get("gamma"), config["focal"]["alpha"], config[f"{copy}_decay"])'
    advice, named = unread(own, early)
    assert (advice.keys() - named, named) == ({"other"}, {"gamma", "focal", "sgd_decay"})


@pytest.mark.parametrize(
    ("early", "stop_at"), [('copy.deepcopy(config)["gamma"]', None), ('False and config["gamma"]', 1)]
)
def test_a_named_key_is_not_reported_where_reads_may_be_unseen(unread, early, stop_at):
    assert unread({"gamma": 1, "other": 1}, early, stop_at=stop_at)[0].keys() == {"other"}


@pytest.mark.parametrize(
    ("loading", "named"),
    [
        ("from losses import focal", {"gamma"}),
        ("from losses.focal import make", {"gamma"}),
        ("import importlib; importlib.import_module(config['kind'])", {"gamma", "other"}),
        ("pass", set()),
    ],
)
def test_a_key_may_be_named_in_a_module_that_only_other_trials_import(unread, tmp_path, loading, named):
    (tmp_path / "losses").mkdir()
    (tmp_path / "losses" / "focal.py").write_text("from .weights import make")
    (tmp_path / "losses" / "weights.py").write_text("make = lambda settings: settings['gamma']")
    assert unread({"kind": "", "gamma": 1, "other": 1}, f"if config['kind']: {loading}")[1] == named
