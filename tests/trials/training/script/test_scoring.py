"""The jobs of `retrain` run a script's rest with models that it must not publish."""

import sys
from dataclasses import replace

import pytest
from huggingface_hub import get_session

from tests.trials.training.script.support import make_spec, source
from trials.errors import InputError
from trials.scoring.evaluation import OWN_SECTION
from trials.spec import Settings
from trials.training.scoring.custom import score_custom


@pytest.fixture
def score(new_folder):
    def score(after, saved=None):
        spec, sent = make_spec(new_folder(), source(after=after)), []
        model = {OWN_SECTION: {}} | ({"name": str(saved)} if saved else {})
        score_custom(replace(spec, settings=Settings({**spec.settings, "model": model})), sent.append)
        return sent[0].statistics

    return score


def test_an_untrained_model_has_no_effect_outside_the_job(score, told):
    found = score("trainer.save_model(); trainer.predict(test); os.system('echo 1 >> $TOLD')")
    assert found.fingerprint and found.caveats == []
    with pytest.raises(InputError, match=r"stopped after its train\(\), where it writes to .*told"):
        score("tell('published'); trainer.predict(test)")
    assert told() == []


def test_a_saved_model_has_effects_only_on_the_way_to_its_test(score, script, told):
    found = score("tell('before'); trainer.evaluate(test); tell('after')", script(source()).spec.model_dir)
    assert told() == [["before"]] and "loss" in found.metrics
    assert "was stopped" in found.caveats[0]  # An evaluation that is named the test may have followed.


def test_an_untrained_models_script_may_read_the_hub(score, monkeypatch):
    def send(request, **options):
        sys.audit("socket.connect", None, "hub")

    monkeypatch.setattr(get_session(), "send", send)
    read = "import huggingface_hub; huggingface_hub.get_session().get('http://hub.invalid')"
    assert score(f"{read}; trainer.predict(test)").fingerprint
