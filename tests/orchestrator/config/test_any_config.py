"""Checks that any config loads or is refused, and that what loads resolves and fits the schema."""

import json
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from jsonschema import Draft202012Validator
from ruamel.yaml import YAML

from orchestrator.config.json_schema import json_schema
from orchestrator.config.schema.catalog import Catalog
from orchestrator.config.schema.training_arguments import training_fields
from trials.errors import InputError

BUILT_IN = """\
name: 2024
task: text-classification
model:
  name: org/tiny
  config: {note: "$${kept} \U0001f600", dropout: 0.1}
  lora: {target_modules: [query, value]}
data:
  files: {train: train.csv, validation: dev.csv}
  columns: {label: 7}
  delimiter: tab
training:
  weight_decay: ${NOT_SET_ANYWHERE:-0.01}
  bf16: no
  optim: lamb
parameters:
  training.learning_rate: {min: 3e-5, max: 1e-3, log: yes}
  model.config.scale: {min: 1, max: 2.0}
  training.batch_size: [16, 32]
metric: loss
search: {method: tpe, max_trials: 5}
scheduler: median
memory: {limit: 300MB}
resources: {gpus: 0.5}
mlflow:
"""
CUSTOM_TRAINER = """\
task: my_module:build
model: {width: 8}
data: {files: train.csv, anything: [1, {a: b}]}
parameters:
  encoder.depth: {values: [1, 2]}
  margin: {min: 0.1, max: 0.5}
metric: {name: recall@10, goal: maximize}
"""
SCRIPT = """\
task: train.py
script:
  args: {version: 1.10, optim.lr: 1e-5, layers: [1, 2], do_train: true, note: ""}
  env: {SEED: 007}
training: {beta: 0.1}
parameters:
  script.args.optim.decay: {min: 0.10, max: 1}
  script.env.MODE: [no, true]
"""
LISTED = "task: train.py\nscript: {args: [--n, 007, null, a=1]}\nparameters: {script.args.a: [1, 2]}\n"
LINKED = """\
task: my_module:build
parameters:
  encoder.depth: {values: [1, 2], guess: 2}
  margin: {min: 0.1, max: 0.5, guess: 0.2}
  training.batch_size: {from: encoder.depth, times: 16}
  training.max_steps: {from: training.batch_size, times: 0.3}
search:
  start_with: [{margin: 0.3}, {encoder: {depth: 1}}]
"""
AUTO = "task: chat\nmodel: {name: org/tiny, lora: {}}\ndata: {files: train.csv}\nparameters: auto\n"
CONFIGS = {"built-in": BUILT_IN, "custom": CUSTOM_TRAINER, "script": SCRIPT, "listed": LISTED}
CONFIGS |= {"linked": LINKED, "auto": AUTO}
VALUES = st.sampled_from(
    [
        *("null", "[]", "{}", "''", "0", "-1", "1.5", "1e999", "true", "a", "a:b", ".", "~", "0,1", "[0,1]"),
        *("[null]", "[a]", "[[1]]", "[{a: 1}]", "{name: a}", "{min: 1, max: 2}", "{values: [1]}"),
        *("${A}", "${A:-}", "${", "*a", "&a", "!x", "<<"),
        *("auto", "margin", "{from: margin}", "{from: model.lora.rank, times: 2}", "[{margin: 0.2}]"),
    ]
)
KEYS = st.sampled_from(
    [
        *("name", "task", "parameters", "metric", "metric.name", "search", "search.method", "mlflow"),
        *("output_dir", "memory.limit", "margin", "encoder", "encoder.depth", "model", "model.name"),
        *("model.lora", "model.lora.rank", "model.config", "model.config.scale.max", "data", "data.files"),
        *("data.files.test", "data.hub", "data.hub.subset", "data.loader", "data.encoding", "training"),
        *("training.bf16", "training.batch_size", "training.learning_rate.min", "training.optim_kwargs.a"),
        *("script", "script.args", "script.args.a", "script.args.a.b", "script.args.optim", "script.env.A"),
        *("margin.guess", "margin.from", "training.batch_size.times", "search.start_with"),
    ]
)
OVERRIDES = st.lists(
    st.builds("{}{}={}".format, st.sampled_from(["", "parameters."]), KEYS, VALUES), max_size=3
)
SEEDED = settings(
    derandomize=True, database=None, deadline=None, max_examples=200, suppress_health_check=list(HealthCheck)
)


@pytest.fixture(scope="module")
def validator():
    return Draft202012Validator(json_schema())


@st.composite
def mutated_configs(draw):
    text = draw(st.sampled_from(list(CONFIGS.values())))
    for _ in range(draw(st.integers(1, 2))):
        start = draw(st.integers(0, len(text)))
        insert = draw(VALUES | st.text(max_size=2) | st.sampled_from("\n\t :,-#[]{}\"'"))
        text = text[:start] + insert + text[start + draw(st.integers(0, 6)) :]
    return text


def check(load, validator, text, *overrides):
    try:
        loaded = load(text.encode(), *overrides)
    except InputError as error:
        assert all(line.startswith("configs/x.yaml") for line in str(error).splitlines())
        return
    resolved = loaded.resolved()
    validator.validate(resolved)
    again = load(json.dumps(resolved, allow_nan=False).encode())
    assert again.resolved() == resolved
    first = {
        key: space["values"][0] if "values" in space else space["min"]
        for key, space in resolved["parameters"].items()
        if "from" not in space
    }
    assert again.settings(first) == loaded.settings(first)
    assert again.data_source(first) == loaded.data_source(first)


@SEEDED
@given(text=mutated_configs())
def test_a_mutated_file_loads_or_is_refused(load, validator, text):
    check(load, validator, text)


@SEEDED
@given(text=st.sampled_from(list(CONFIGS.values())), overrides=OVERRIDES)
def test_any_override_loads_or_is_refused(load, validator, text, overrides):
    check(load, validator, text, *overrides)


@pytest.mark.parametrize("text", CONFIGS.values(), ids=CONFIGS)
def test_valid_configs_fit_the_schema_and_resolve_to_themselves(load, validator, text):
    assert list(validator.iter_errors(YAML(typ="safe").load(text))) == []
    loaded = load(text.encode())
    assert load(json.dumps(loaded.resolved()).encode()).config.parameters == loaded.config.parameters


@pytest.mark.parametrize(
    "change",
    [
        *({"parameters": "all"}, {"parameters": {"a": {"times": 2}}}, {"search": {"start_with": [1]}}),
        *({"trainig": {}}, {"training": {"learning_rate": "fast"}}, {"training": {"learnig_rate": 1}}),
        *({"data": {"max_length": 0}}, {"memory": "a"}, {"script": {}}, {"task": "a.py", "script": {"a": 1}}),
    ],
)
def test_the_schema_flags_mistakes(validator, change):
    assert not validator.is_valid(YAML(typ="safe").load(BUILT_IN) | change)


def test_the_schema_describes_training_arguments(validator):
    Draft202012Validator.check_schema(validator.schema)
    training = validator.schema["properties"]["training"]["properties"]
    assert "learning rate" in training["learning_rate"]["description"]
    assert "cosine" in training["lr_scheduler_type"]["anyOf"][0]["enum"]
    assert "output_dir" not in training


def test_the_docs_list_every_key():
    page = (Path(__file__).parents[3] / "docs/config.md").read_text()
    keys = [setting.key for setting in Catalog(None).declared if not setting.section]
    keys = [key for key in keys if key.removeprefix("training.") not in training_fields()]
    free_names = ("model.generation.", "data.hub.splits.")
    assert [key for key in keys if f"`{key}`" not in page and not key.startswith(free_names)] == []
