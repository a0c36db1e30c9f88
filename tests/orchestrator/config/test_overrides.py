import pytest

from orchestrator.config.schema.search_space import Choice, Range

RATE = "training.learning_rate"
SWEPT = f"parameters:\n  {RATE}: {{min: 1e-5, max: 1e-3, log: true}}"


def test_values_short_forms_and_order(load):
    config = load(
        "scheduler: median",
        "scheduler.grace_epochs=2",
        "model.config={a: [1, no]}",
        "data.delimiter=,",
        "name=first",
        "name=007",
    ).config
    assert (config.scheduler.type, config.scheduler.grace_epochs) == ("median", 2)
    assert (config.model.name, config.model.config) == ("org/tiny", {"a": [1, "no"]})
    assert (config.data.delimiter, config.name) == (",", "007")


@pytest.mark.parametrize(
    ("overrides", "parameters"),
    [
        ([f"{RATE}={{values: [1e-3]}}"], {RATE: Choice([1e-3])}),
        ([f"{RATE}.values=[1e-3]"], {RATE: Choice([1e-3])}),
        ([f"{RATE}.max=1e-2"], {RATE: Range(1e-5, 1e-2, log=True)}),
        ([f"{RATE}=null"], {}),
        ([f"{RATE}=null", "data.seed.min=1", "data.seed.max=3"], {"data.seed": Range(1, 3, integer=True)}),
    ],
)
def test_changing_the_space(load, overrides, parameters):
    assert load(SWEPT, *(f"parameters.{override}" for override in overrides)).config.parameters == parameters


def test_setting_a_swept_key_pins_it(load):
    loaded = load(SWEPT, f"{RATE}=0.5")
    assert (loaded.config.parameters, loaded.settings({})[RATE]) == ({}, 0.5)
    assert loaded.warnings == [f"configs/x.yaml: --set {RATE}: this pins {RATE}, which is no longer swept"]


def test_setting_a_section_pins_the_keys_that_it_decides(load):
    text = "parameters: {model.name: [a, b], model.lora.rank: [2, 4], data.seed: [1, 2]}"
    loaded = load(text, "model=c", "model.lora=null")
    assert list(loaded.config.parameters) == ["data.seed"]
    assert (loaded.config.model.name, loaded.config.model.lora) == ("c", None)


def test_an_overridden_value_needs_no_variable(load):
    assert load("name: ${NOT_SET_ANYWHERE}", "name=a").config.name == "a"


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("name", "name: write KEY=VALUE"),
        ("training.sed=1", "training.sed: no such setting. Did you mean seed?"),
        ("keep_models=x", "keep_models: got 'x', but it must be a whole number"),
        ("model.config={a: 1", "model.config: not valid YAML"),
        ("task.x=1", "task.x: task is set to a value"),
        (f"parameters.{RATE}.max=1e-6", f"parameters.{RATE}: min (1e-05) must be under max (1e-06)"),
        ("parameters.training.learnig_rate=null", "parameters.training.learnig_rate: it is not swept"),
    ],
)
def test_errors_name_the_command_line(refusal, override, message):
    assert refusal(SWEPT, override).startswith(f"configs/x.yaml: --set {message}")
