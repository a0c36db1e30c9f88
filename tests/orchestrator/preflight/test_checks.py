import json
from types import SimpleNamespace

import pytest
from huggingface_hub import errors

from orchestrator.preflight.checks import check_model, check_task
from tests.trials.tasks.support import make_spec, make_trainer, save_as
from trials.errors import SettingError
from trials.tasks.models.load_errors import advice

TASK = "text-classification"


@pytest.mark.parametrize(
    ("architecture", "limit"),
    [("RobertaModel", 33), ("MPNetModel", 32), ("BertModel", 34), ("BartModel", 34)],
)
def test_the_limit_that_is_named_is_the_longest_row_that_trains(tmp_path, architecture, limit):
    base = save_as(architecture, tmp_path / "base", max_position_embeddings=34)
    rows = [{"text": "w1 " * 40, "label": label} for label in "ab"]
    at_the_limit, past_it = (
        make_spec(tmp_path / "trial", TASK, base, f"data.max_length={length}", train=rows, validation=rows)
        for length in (limit, limit + 1)
    )
    with pytest.raises(SettingError, match=rf"data\.max_length: .* takes at most {limit} tokens"):
        check_model(TASK, past_it.settings)
    check_model(TASK, at_the_limit.settings)
    assert make_trainer(at_the_limit).evaluate()["eval_loss"] > 0


def test_label_smoothing_is_refused_in_regression(tmp_path):
    spec = make_spec(tmp_path, "text-regression", tmp_path, "training.label_smoothing_factor=0.1")
    with pytest.raises(SettingError, match=r"training\.label_smoothing_factor: regression has no classes"):
        check_task(spec.task, spec.settings)


@pytest.mark.parametrize(
    ("task", "files", "message"),
    [
        (TASK, {"config.json": None}, "it has no config.json"),
        (TASK, {"tokenizer.json": None, "tokenizer_config.json": None}, "it has no tokenizer"),
        (TASK, {"config.json": {"model_type": "newer"}}, "this release of transformers knows the model"),
        ("seq2seq", {}, "cannot build a seq2seq model from .*Choose another model or task"),
    ],
)
def test_a_folder_that_does_not_load_gets_advice_that_fits(tmp_path, task, files, message):
    base = save_as("BertModel", tmp_path / "base")
    for name, content in files.items():
        (base / name).write_text(json.dumps(content)) if content else (base / name).unlink()
    with pytest.raises(SettingError, match=message) as refusal:
        check_model(task, make_spec(tmp_path / "trial", task, base).settings)
    assert "HF_TOKEN" not in str(refusal.value)


def test_a_model_that_is_not_cached_offline_gets_advice_on_the_connection(tmp_path):
    with pytest.raises(SettingError, match="the connection and HF_HUB_OFFLINE"):
        check_model(TASK, make_spec(tmp_path, TASK, "nobody/nothing").settings)


@pytest.mark.parametrize(
    ("kind", "fix"),
    [
        (errors.GatedRepoError, "Accept its terms"),
        (errors.RevisionNotFoundError, "Correct model.revision"),
        (errors.RepositoryNotFoundError, "if the model is private"),
        (None, "Install what it needs"),
    ],
)
def test_the_advice_follows_the_cause(kind, fix):
    response, error = SimpleNamespace(headers={}, request=None), OSError("It failed")
    error.__cause__ = kind("", response=response) if kind else ImportError()
    assert fix in advice(error, "some/model", "main", False)
