"""Hub kernels are off unless they are asked for. On a CPU none is downloaded, but `use_kernels` tells."""

import json
from dataclasses import replace

import pytest
import torch
import transformers

from orchestrator.tracking.models.packaging import package
from tests.trials.tasks.support import make_spec, run, scoring_spec
from tests.trials.training import support as custom
from trials import records
from trials.prediction.predictor import Predictor
from trials.prediction.serving import Served
from trials.spec import Settings
from trials.tasks import TASK_NAMES
from trials.tasks.models.hub_kernels import uses_kernels
from trials.training import jobs
from trials.training.merging import merge_job
from trials.training.setup.components import built_in_components

needs_kernels = pytest.mark.skipif(
    not transformers.utils.is_kernels_available(), reason="this transformers has no kernels package"
)


@pytest.fixture
def kernels_in(monkeypatch, tmp_path):
    """Calls a function, and returns the `use_kernels` of the models that ran in it."""
    monkeypatch.delenv("USE_HUB_KERNELS", raising=False)
    monkeypatch.chdir(tmp_path)

    def kernels_in(function, *arguments, **options):
        called = set()
        with torch.nn.modules.module.register_module_forward_pre_hook(lambda module, _: called.add(module)):
            function(*arguments, **options)
        models = [each for each in called if isinstance(each, transformers.PreTrainedModel)]
        parts = {part for model in models for child in model.children() for part in child.modules()}
        return {model.use_kernels for model in models if model not in parts}

    return kernels_in


def complete(job, spec, sent, **options):
    sent += run(job, spec, **options)


def recorded(sent):
    return {record.facts["kernels"] for record in sent if isinstance(record, records.Started)}


@pytest.mark.parametrize("task", TASK_NAMES)
def test_settings_without_the_key_load_no_kernels(spec_for, task):
    spec = spec_for(task)
    model = {key: value for key, value in spec.settings["model"].items() if key != "kernels"}
    spec = replace(spec, settings=Settings({**spec.settings, "model": model}))
    assert not built_in_components(spec, for_test=False).keywords["model"].use_kernels


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ([], False),
        pytest.param(["model.kernels=true"], True, marks=needs_kernels),
        pytest.param(["model.kernels=true", "model.lora={}"], True, marks=needs_kernels),
    ],
)
def test_every_use_of_a_model_follows_the_config(kernels_in, model_folder, tmp_path, overrides, expected):
    base, sent = model_folder("bert"), []
    spec = make_spec(tmp_path / "trial", "text-classification", base, "training.max_steps=2", *overrides)
    assert kernels_in(complete, jobs.train, spec, sent, is_dry_run=True) == {expected}
    assert kernels_in(complete, jobs.train, spec, sent) == {expected}
    assert recorded(sent) == {json.dumps(expected)}
    assert json.loads((spec.model_dir / "score.json").read_text()).get("kernels", False) is expected

    complete(merge_job, spec, sent)
    assert kernels_in(complete, jobs.test, spec, sent) == {expected}
    for metric in ("accuracy", "loss"):
        scoring = scoring_spec(spec, metric)
        scoring.settings["model"]["kernels"] = not expected  # The config may have changed since.
        assert kernels_in(complete, jobs.score, scoring, sent) == {expected}
    assert kernels_in(list, Predictor(spec.model_dir).predict([{"text": "w1"}])) == {expected}
    assert kernels_in(Served(str(spec.model_dir)).predict, "w1") == {expected}


@needs_kernels
def test_a_registered_model_requires_kernels_only_if_it_uses_them(tmp_path):
    (weights := tmp_path / "model").mkdir()
    for kernels in (False, True):
        (weights / "score.json").write_text(json.dumps({"kernels": kernels}))
        package(weights, tmp_path / "packaged")
        assert ("kernels==" in (tmp_path / "packaged" / "requirements.txt").read_text()) is kernels


@pytest.mark.parametrize(
    ("model", "options", "expected"),
    [
        ({}, {}, False),
        ({"kernels": False}, {}, False),
        ({"kernels": [3, 5]}, {}, False),
        ({"kernels": True}, {"use_kernels": False}, False),
        pytest.param({"kernels": True}, {}, True, marks=needs_kernels),
        pytest.param({}, {"use_kernels": True}, True, marks=needs_kernels),
    ],
)
@pytest.mark.parametrize("key", ["model", "model_init"])
def test_a_custom_trainer_gets_kernels_only_on_request(
    kernels_in, model_folder, tmp_path, key, model, options, expected
):
    def load():
        auto_class = transformers.AutoModelForSequenceClassification
        return auto_class.from_pretrained(model_folder("bert"), **options)

    def build(settings):
        rows = [{"input_ids": [4, 5], "labels": 0}] * 2
        datasets = dict.fromkeys(("train_dataset", "eval_dataset", "test_dataset"), rows)
        return {key: load() if key == "model" else load, "args": custom.arguments(max_steps=1), **datasets}

    stock, sent = vars(transformers.PreTrainedModel)["from_pretrained"], []
    spec = custom.make_spec(tmp_path / "trial", build, None, {"model": model})
    assert kernels_in(complete, jobs.train, spec, sent) == {expected}
    assert kernels_in(complete, jobs.test, spec, sent) == {expected}
    assert recorded(sent) == {json.dumps(expected)}
    is_reported = any("model.kernels" in each.text for each in sent if isinstance(each, records.Notice))
    assert is_reported == (model == {"kernels": [3, 5]})
    assert vars(transformers.PreTrainedModel)["from_pretrained"] is stock


@needs_kernels
def test_a_layer_that_a_script_kernelizes_is_on_record():
    import kernels

    class Fast(torch.nn.Module):
        def forward(self, states):
            return states

    class Repository:
        def load(self):
            return Fast

    @kernels.use_kernel_forward_from_hub("Slow")
    class Slow(torch.nn.Module):
        def forward(self, states):
            return states

    model = torch.nn.Sequential(Slow())
    assert not uses_kernels(model)
    with kernels.use_kernel_mapping({"Slow": {"cpu": Repository()}}, inherit_mapping=False):
        kernels.kernelize(model, mode=kernels.Mode.INFERENCE, device="cpu")
    assert uses_kernels(model)
