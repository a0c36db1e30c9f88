import pytest

from orchestrator.cli.common import open_config
from orchestrator.preflight.inputs import Inputs
from tests.orchestrator.support import configured
from trials.errors import InputError

MODEL = "google/bert_uncased_L-2_H-128_A-2"


@pytest.fixture
def checked(tmp_path):
    rows = "".join(f"text number {row},{'ab'[row % 2]}\n" for row in range(60))
    (tmp_path / "train.csv").write_text(f"text,label\n{rows}")

    def checked(parameters=None, warn=print, **config):
        defaults = {
            "task": "text-classification",
            "model": MODEL,
            "data": {"files": "train.csv"},
            "metric": "loss",
        }
        path = configured(tmp_path, parameters or {}, **defaults | config).path
        with open_config(path, None) as loaded:
            inputs = Inputs(loaded, tmp_path / "inputs")
            return inputs, inputs.check(warn)

    return checked


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (
            {"data": {"files": "train.csv", "columns": {"label": "lable"}}},
            "data.columns.label: .*Did you mean label",
        ),
        ({"model": {"name": MODEL, "config": {"hiden_dropout_prob": 0}}}, "Did you mean hidden_dropout_prob"),
        ({"model": {"name": MODEL, "config": {"num_labels": 3}}}, "the task sets this from the data"),
        ({"model": "./"}, "model.name: cannot load"),
        ({"parameters": {"data.max_length": [64, 1024]}}, "data.max_length: .* takes at most 512 tokens"),
        ({"training": {"optim": "torch.optim:Adum"}}, "training.optim: .*Did you mean Adam"),
        ({"training": {"dataloader_prefetch_factor": 2}}, "training: transformers refuses these settings"),
        ({"parameters": {"training.class_weights": [None, {"A": 2}]}}, "no label 'A'. Did you mean a"),
        ({"parameters": {"training.class_weights.c": [1, 2]}}, "class_weights.c: there is no label 'c'"),
        ({"training": {"class_weights": {"a.b": 2}}}, "class_weights: there is no label 'a.b'"),
        ({"task": "causal-lm"}, "would see the tokens that it must predict"),
        ({"task": "no_such_script:build"}, "task: no module named no_such_script"),
    ],
)
def test_what_would_fail_the_trials_is_refused_with_its_line(checked, config, message):
    with pytest.raises(InputError, match=rf"x\.yaml:\d+: .*{message}"):
        checked(**config)


def test_data_is_read_once_for_each_distinct_source(checked):
    space = {"data.seed": [0, 1], "data.max_length": [16, 32], "training.bf16": [False, True]}
    inputs, fingerprints = checked(space)
    assert len(inputs.all_splits()) == len(fingerprints["data"].split()) == 2
    assert len(fingerprints["base model"]) == 40


def test_a_swept_key_without_effect_gets_a_warning(checked):
    warnings = []
    checked({"training.warmup_steps": [0, 10]}, warnings.append, training={"lr_scheduler_type": "constant"})
    (warning,) = warnings
    assert "training.warmup_steps: this has no effect with lr_scheduler_type: constant" in warning


def test_an_argument_that_the_task_ignores_gets_a_warning(checked):
    data = {"files": "train.csv", "columns": {"text_pair": "label"}}
    warnings = []
    checked(warn=warnings.append, task="dual-encoder", data=data, training={"label_smoothing_factor": 0.1})
    assert "training.label_smoothing_factor: this has no effect with a dual encoder" in warnings[-1]


def test_a_custom_trainers_files_are_compared_by_content(checked, tmp_path):
    def fingerprints(name, content):
        (tmp_path / name).write_text(content)
        return checked(task="json:loads", model={}, data={"files": {"train": name}})[1]

    assert fingerprints("a.txt", "same") == fingerprints("b.txt", "same") != fingerprints("b.txt", "edited")
