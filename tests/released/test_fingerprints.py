"""Hashes that format 1 stored still match, or `retrain` would sweep again and the memory cache go unused."""

import pytest

from orchestrator.cluster.memory_cache import memory_key
from orchestrator.retraining.retrain_runs import attempt_fingerprint
from tests.orchestrator.support import configured
from trials.spec import TrialSpec

FULL = {
    "model": {"name": "org/m", "lora": {}, "generation": {"num_beams": 2}, "config": {"dropout_rate": 0.1}},
    "data": {"hub": "a/b", "prefix": "x", "encoding": "utf-8"},
    "training": {
        "learning_rate": 1e-3,
        "lr_scheduler_kwargs": {"a": 1},
        "bf16": True,
        "eval_strategy": "epoch",
    },
    "resources": {"tiers": [{"cpus": 2}]},
    "retrain": {"floor": 0.1, "keep_sweeps": 1},
    "storage": "s3://a/b",
    "memory": {"limit": "1GB"},
}
PLAIN = {"model": "org/m", "data": {"loader": "a:b", "loader_kwargs": {"k": 1}, "columns": {"label": "y"}}}


def hashes(folder, task, config):
    loaded = configured(folder, {"training.batch_size": [8, 16]}, task=task, metric="loss", **config)
    settings = loaded.settings({"training.batch_size": 8})
    spec = TrialSpec(task, settings, None, "m", "maximize", "d", "c")
    return attempt_fingerprint(loaded.resolved(), {"data": "d"}), memory_key(spec, dict(settings))


@pytest.mark.parametrize(
    ("task", "config", "released"),
    [
        ("seq2seq", FULL, ("f384a2aad90463ec", "9894ec0017565e76")),
        ("text-regression", PLAIN, ("1d84ac60ef73b99a", "259dc0aaafebfbe5")),
    ],
)
def test_they_are_those_of_format_1_until_a_later_key_is_set(tmp_path, task, config, released):
    assert hashes(tmp_path, task, config) == released
    model = config["model"] if isinstance(config["model"], dict) else {"name": config["model"]}
    assert not set(hashes(tmp_path, task, config | {"model": model | {"kernels": True}})) & set(released)
