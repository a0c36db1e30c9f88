"""A base model that brings its own code works where the config trusts it, and runs nowhere else."""

import json
import shutil

import pytest

from orchestrator.preflight.checks import check_model
from tests.trials.tasks.support import LORA, make_rows, make_spec, run, save_as, scoring_spec
from trials import records
from trials.errors import InputError
from trials.prediction.model_info import InferenceOptions, model_files
from trials.prediction.predictor import Predictor
from trials.scoring.per_example import per_example_stats
from trials.tasks.metrics.losses import LOSS
from trials.training import jobs

TASK, TRUST = "text-classification", "model.config.trust_remote_code=true"
CODE = """
import transformers

class OwnConfig(transformers.BertConfig):
    model_type = "{name}"

class OwnTokenizer(transformers.PreTrainedTokenizerFast):
    pass

class OwnClassifier(transformers.BertForSequenceClassification):
    config_class = OwnConfig
"""


@pytest.fixture
def base(tmp_path):
    """Each has a type of its own, because transformers remembers the classes that it has trusted."""
    folder = save_as("BertModel", tmp_path / tmp_path.name)
    (folder / "own.py").write_text(CODE.format(name=tmp_path.name))
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForSequenceClassification": "own.OwnClassifier"}
    changes = {
        "config.json": {"model_type": tmp_path.name, "auto_map": classes},
        "tokenizer_config.json": {
            "auto_map": {"AutoTokenizer": [None, "own.OwnTokenizer"]},
            "tokenizer_class": "OwnTokenizer",
        },
    }
    for name, change in changes.items():
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | change))
    return folder


@pytest.fixture(autouse=True)
def modules_cache(tmp_path_factory, monkeypatch):
    cache = str(tmp_path_factory.getbasetemp() / "modules")
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", cache)


@pytest.mark.parametrize("lora", [[], [LORA]], ids=["whole", "lora"])
def test_the_winner_carries_the_trusted_code(tmp_path, base, lora):
    spec = make_spec(tmp_path / "trial", TASK, base, TRUST, "training.max_steps=1", *lora)
    check_model(TASK, spec.settings)
    run(jobs.train, spec)
    shutil.rmtree(base)

    (tested,) = (each.metrics for each in run(jobs.test, spec) if isinstance(each, records.Tested))
    assert LOSS.score(per_example_stats(scoring_spec(spec, "loss"))) == pytest.approx(tested["loss"])
    assert json.loads((spec.model_dir / "config.json").read_text())["architectures"] == ["OwnClassifier"]
    (sent := tmp_path / "sent").mkdir()
    for file in model_files(spec.model_dir):
        shutil.copy(file, sent)
    assert "label" in next(Predictor(sent).predict(make_rows(TASK, 1, 0)))


def test_code_that_is_not_trusted_never_runs(tmp_path, base):
    (base / "own.py").write_text("raise SystemExit")
    with pytest.raises(
        InputError, match=r"code of its own\. If you trust that, set model\.config\.trust_remote"
    ):
        check_model(TASK, make_spec(tmp_path / "trial", TASK, base).settings)
    with pytest.raises(InputError, match="it needs code of its own"):
        Predictor(base, InferenceOptions(TASK))
