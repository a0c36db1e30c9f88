import json

import pytest

from orchestrator.cli.validate import as_section
from orchestrator.config.loader import load_config
from orchestrator.config.schema.search_space import holds
from trials.tasks import TASK_NAMES

AUTO, LORA = "parameters: auto\n", "model: {name: org/tiny, lora: {}}\n"
RATE, BATCH = "training.learning_rate", "training.batch_size"
RANK, ALPHA = "model.lora.rank", "model.lora.alpha"


@pytest.mark.parametrize("model", ["", LORA], ids=["whole", "lora"])
@pytest.mark.parametrize("task", TASK_NAMES)
def test_each_tasks_space_is_small_and_is_the_sweep_that_validate_shows(load, task, model):
    loaded = load(f"task: {task}\n{model}{AUTO}")
    assert loaded.is_auto and loaded.warnings == [] and 2 <= len(loaded.swept) <= 4
    assert holds(loaded.config.parameters[RATE], 1e-5) and holds(loaded.config.parameters[RATE], 1e-3)
    assert (RANK in loaded.swept) == bool(model)
    resolved = loaded.resolved()
    assert "guess" not in json.dumps(resolved)
    # Resuming and retraining compare only this.
    assert load(f"task: {task}\n{model}{as_section(resolved['parameters'])}").resolved() == resolved


@pytest.mark.parametrize(
    ("text", "overrides", "keys"),
    [
        ("training: {batch_size: 32}", [], [RATE]),
        ("training: {batch_size: 32}", ["training={}"], [RATE, BATCH]),
        ("model: {name: a, lora: {rank: 4}}", [], [RATE, BATCH]),
        ("model: {name: a, lora: {alpha: 4}}", [], [RATE, BATCH, RANK]),
        ("model: {name: a, lora: null}", [], [RATE, BATCH]),
        ("", [f"{RATE}=1e-4"], [BATCH]),
        ("", [f"parameters.{BATCH}=null", "parameters.data.seed=[1]"], [RATE, "data.seed"]),
        ("", [f"parameters.{RATE}.max=1", "model.lora={}"], [RATE, BATCH, RANK, ALPHA]),
        ("", [f"parameters.{RANK}=[2]"], [RATE, BATCH, RANK, ALPHA]),
        ("", ["parameters.model.lora=[null, {}]"], [RATE, BATCH, "model.lora"]),
        (LORA, ["model.lora=null"], [RATE, BATCH]),
        ("", ["task=preference"], [RATE, "training.beta"]),
        ("task: preference\nmetric: eval_loss", [], [RATE]),
    ],
)
def test_the_space_follows_the_config_and_its_overrides(load, text, overrides, keys):
    assert list(load(AUTO + text, *overrides).swept) == keys


@pytest.mark.parametrize("task", ["train.py", "my_module:build"])
def test_the_users_own_code_has_no_usual_space(refusal, task):
    (line,) = refusal(f"task: {task}\n{AUTO}".encode()).splitlines()
    assert line.startswith("configs/x.yaml:2: parameters: only a built-in task has a usual space. List")


def test_auto_comes_from_an_override_or_a_variable_too(load, folder):
    expected = load(AUTO).resolved()
    assert load("parameters: {data.seed: [1]}", "parameters=auto").resolved() == expected
    assert load("parameters: ${NOT_SET_ANYWHERE:-auto}").resolved() == expected
    edited = [f"parameters.{RATE}.max=1"]
    assert load(AUTO, *edited).config.parameters[RATE].max == 1
    assert load_config(folder / "x.yaml", edited, locations_only=True).config.name == "x"


def test_a_config_that_leaves_nothing_to_sweep_is_warned_of(load):
    (warning,) = load(AUTO + "training: {batch_size: 8, learning_rate: 0.1}").warnings
    assert warning.startswith("configs/x.yaml:1: parameters: the config fixes every key")


def test_another_word_is_refused(refusal):
    assert refusal("parameters: automatic").endswith("or be auto")
