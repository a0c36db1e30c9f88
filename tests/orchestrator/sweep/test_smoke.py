"""Runs the head node's smoke tests, each in a forked process as the commands do."""

import json
import os
import re
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from orchestrator.cli.common import open_config
from orchestrator.preflight import checks
from orchestrator.preflight.inputs import Inputs
from orchestrator.sweep.smoke import head_node
from orchestrator.sweep.smoke.blame import blamed_values
from orchestrator.sweep.smoke.run import SmokeTest
from orchestrator.sweep.smoke.settings import distinct_settings
from tests.end_to_end.support import free_port
from tests.orchestrator.support import configured
from tests.trials.tasks.support import VOCABULARY, make_rows, make_tokenizer, save_model
from trials.errors import InputError
from trials.worker import fork_server

SCRIPT = """
import os, signal, time
from tests.trials.training.support import parts

def build(settings):
    os.environ["SET_BY_THE_SCRIPT"] = "1"
    open("written by the script", "w").close()
    kind, x = settings.get("kind"), settings.get("x", 0.5)
    if kind == "crashes":
        os.kill(os.getpid(), signal.SIGKILL)
    hog = b"x" * 300_000_000 if kind == "large" else b""
    time.sleep(1000 * (kind in ("hangs", "large")))
    assert kind != "buggy" and 0 < x < 1, "a bug"
    return parts()
"""


@pytest.fixture(scope="module")
def server():
    with fork_server.opened():
        yield


@pytest.fixture
def smoke(tmp_path, tmp_path_factory, server):
    (tmp_path / "script.py").write_text(SCRIPT)

    def smoke(parameters=None, is_strict=True, asks_workers=False, **config):
        path = configured(
            tmp_path, parameters or {}, **{"metric": "loss", "ray": {"address": "local"}} | config
        ).path
        warnings, scratch = [], tmp_path_factory.mktemp("scratch")
        with open_config(path, None) as loaded:
            terminal = SimpleNamespace(warn=warnings.append, say=print, redirected_to=nullcontext)
            inputs = Inputs(loaded, tmp_path_factory.mktemp("inputs"))
            inputs.check()
            test = SmokeTest(loaded, inputs, terminal, is_strict)
            try:
                test.run_without_a_sweep(scratch, None) if asks_workers else test.run_here(scratch)
            finally:
                assert not list(scratch.iterdir()) and "SET_BY_THE_SCRIPT" not in os.environ
                assert not list(tmp_path.glob("written*"))
        return test, warnings

    return smoke


@pytest.fixture
def built_in(tmp_path):
    def built_in(task="text-classification", kind="bert", texts=(), vocab_size=None, **model):
        rows = make_rows(task, 40, 0)
        for at, text in dict(texts).items():
            rows[at]["text"] = text
        for name, part in (("train", rows), ("validation", make_rows(task, 9, 1))):
            (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, part)))
        save_model(kind, tmp_path / "model", vocab_size)
        data = {"files": {"train": "train.jsonl", "validation": "validation.jsonl"}, "max_length": 16}
        return {"task": task, "model": {"name": str(tmp_path / "model"), **model}, "data": data}

    return built_in


def distinct(folder, parameters, **config):
    loaded = configured(folder, parameters, **config)
    return distinct_settings(loaded)


def test_numbers_that_only_tune_the_training_make_no_new_setting(tmp_path):
    space = {
        "training.learning_rate": [1e9, 1e-3],
        "training.batch_size": [32, 16],
        "training.num_train_epochs": [1, 2],
        "training.lr_scheduler_type": ["linear", "cosine"],
        "dropout": [0.2, 0.1, 0.3],
        "heads": {"min": 2, "max": 8},
    }
    found = distinct(tmp_path, space)
    values = [sorted({params[key] for params in found}) for key in space]
    assert values == [[1e-3], [16], [1], ["cosine", "linear"], [0.1, 0.3], [2, 8]]
    assert len(found) == 8


def test_a_large_space_has_each_value_once_and_all_the_last_values_together(tmp_path):
    space = {"a": [1, 2, 3], "b": ["x", "y", "z"], "c": [True, False]}
    found = distinct(tmp_path, space)
    assert len(found) == 7 and {"a": 3, "b": "z", "c": False} in found
    assert all({params[key] for params in found} == set(values) for key, values in space.items())


def test_the_fewest_values_are_blamed():
    grid = [{"a": a, "b": b, "c": c} for a in (1, 2) for b in (1, 2) for c in (1, 2)]
    assert blamed_values(grid[-1], grid[4:], grid[:4]) == {"a": 2}
    assert blamed_values(grid[-1], grid[6:], grid[:6]) == {"a": 2, "b": 2}
    assert blamed_values(grid[-1], grid, []) == {}
    # The first value of b is bad, so the only setting with a=2 fails as well.
    assert blamed_values(grid[4], [grid[0], grid[4]], [grid[2]]) == {"b": 1}


def test_a_token_beyond_the_embeddings_is_refused_with_its_row(smoke, built_in):
    config = built_in(texts={30: "w1 say w2"}, vocab_size=len(VOCABULARY) - 1)
    row = r"row 31 of the train split \(12 tokens: 'w1 say w2'\)"
    with pytest.raises(InputError, match=rf"x\.yaml:\d+: task: the first step fails on {row}: IndexError"):
        smoke(is_strict=False, **config)


def test_a_length_that_the_model_cannot_take_is_blamed_with_no_rule_for_it(smoke, built_in, monkeypatch):
    monkeypatch.setattr(checks, "check_model", lambda task, settings: "")
    config = built_in("causal-lm", "gpt2", texts={20: "w1 " * 50})
    config["data"]["max_length"] = 34
    with pytest.raises(InputError, match=r"\d: data.max_length: .* row 21 .*34 tokens.* It runs at 26$"):
        smoke(**config)


def test_the_fixed_key_without_which_it_runs_is_blamed(smoke, built_in):
    training = {"optim": "sgd", "optim_kwargs": {"nesterov": True}}
    with pytest.raises(InputError, match=r"\d: training.optim_kwargs.nesterov: .* It runs without this key$"):
        smoke(training=training, **built_in())


def test_a_tokenizer_that_cannot_pad_is_refused(smoke, built_in, tmp_path):
    config, tokenizer = built_in(kind="gpt2"), make_tokenizer("gpt2")
    tokenizer.eos_token = None
    tokenizer.save_pretrained(tmp_path / "model")
    with pytest.raises(InputError, match=r"x\.yaml:\d+: .*pad"):
        smoke(**config)


def test_a_bad_generation_option_is_refused(smoke, built_in):
    config = built_in("seq2seq", "t5", generation={"max_new_tokens": 2})
    with pytest.raises(
        InputError, match=r"with model.generation.forced_eos_token_id=999, the evaluation fails"
    ):
        smoke({"model.generation.forced_eos_token_id": [1, 999]}, **config)


def test_an_error_that_names_its_key_is_given_that_keys_line(smoke, built_in, tmp_path):
    with pytest.raises(InputError, match=r"model.lora.target_modules: .*List some of query") as raised:
        smoke(**built_in(lora={"target_modules": ["q_proj"]}))
    line = int(re.search(r"x\.yaml:(\d+)", str(raised.value))[1])
    assert "target_modules" in (tmp_path / "x.yaml").read_text().splitlines()[line - 1]


def test_some_failing_settings_fail_validate_but_only_warn_a_sweep(smoke):
    space = {"kind": ["buggy", "fine", "crashes"], "training.learning_rate": [0.1, 0.2]}
    test, warnings = smoke(space, is_strict=False)
    assert test.tally.startswith("1 of 3 distinct settings")
    assert (
        "kind: with kind=buggy, loading the model and the data fails: AssertionError: a bug (script.py:"
        in warnings[0]
    )
    assert "kind: with kind=crashes, the trial's process was killed by SIGKILL" in warnings[1]
    with pytest.raises(InputError) as raised:
        smoke(space)
    assert str(raised.value).splitlines() == warnings


def test_a_sweep_is_refused_only_if_nothing_inside_its_ranges_runs_either(smoke):
    assert len(smoke({"x": {"min": 0.0, "max": 1.0}}, is_strict=False)[1]) == 1
    with pytest.raises(InputError, match=r"x\.yaml:\d+: task: .*a bug"):
        smoke({"x": {"min": 1.0, "max": 2.0}}, is_strict=False)


def test_a_script_that_hangs_is_given_up_with_a_warning(smoke, monkeypatch):
    monkeypatch.setattr(head_node, "MAX_SECONDS", 0)
    _, (warning,) = smoke({"kind": ["hangs", "fine"]})
    assert "2 of 2 distinct settings have not been seen to run: the smoke test ran out of time" in warning


def test_what_outgrows_the_head_node_is_left_to_a_worker(smoke, built_in, monkeypatch):
    monkeypatch.setattr(head_node, "free_ram", lambda: 400_000_000)
    test, warnings = smoke({"kind": ["large", "fine"]})
    assert (list(test.left.values()), warnings) == ([{"kind": "large"}], [])
    monkeypatch.setattr(head_node, "free_ram", lambda: 100_000)
    monkeypatch.setattr(head_node, "TrialProcess", None)  # The config tells the size.
    assert len(smoke(**built_in())[0].left) == 1


def test_with_a_cluster_what_fails_here_or_needs_a_gpu_is_left_to_a_worker(smoke):
    space = {"kind": ["buggy", "fine"], "training.fp16": [False, True]}
    test, _ = smoke(space, ray={"address": f"127.0.0.1:{free_port()}"})
    assert [tuple(params.values()) for params in test.left.values()] == [
        ("buggy", False),
        ("buggy", True),
        ("fine", True),
    ]
    test, (warning,) = smoke(training={"fp16": True}, resources={"gpus": 1})
    assert not test.left and warning.endswith("training.fp16: this machine has no GPU to try it on")


def test_without_a_worker_the_head_nodes_findings_stand(smoke, built_in, monkeypatch, tmp_path):
    cluster = {"ray": {"address": f"127.0.0.1:{free_port()}"}, "asks_workers": True}
    _, (warning,) = smoke(training={"fp16": True}, **cluster)
    assert "ray.address: no worker was tried: cannot attach" in warning
    with pytest.raises(InputError, match="a bug"):
        smoke({"kind": ["buggy"]}, **cluster)
    monkeypatch.setattr(head_node, "free_ram", lambda: 100_000)
    with pytest.raises(InputError, match="the model must be tried on a worker, but cannot attach"):
        smoke(**built_in() | cluster)
    assert not (tmp_path / "sweeps").exists()
