import json

import pytest

from orchestrator.config.uris import without_secrets
from orchestrator.config.validation.script import OVERRIDDEN
from trials.training.setup import arguments

KEY = "a1B2" * 9


def config(text="", task="train.py"):
    return f"task: {task}\n{text}\n{'' if 'parameters:' in text else 'parameters: {}'}".encode()


def test_the_script_has_one_path_from_the_configs_folder(load, folder):
    (folder / "my src").mkdir()
    for path in (folder / "my src" / "a b.py", folder.parent / "up.py"):
        path.write_bytes(b"\xef\xbb\xbfprint('\\d')\r\nraise SystemExit\r\n")
    written = ["./train.py", "my src/a b.py", "../up.py", folder / "train.py", folder.parent / "up.py"]
    found = [load(config(task=each)).config.task for each in written]
    assert found == ["train.py", "my src/a b.py", "../up.py", "train.py", "../up.py"]


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ("trian.py", "trian.py does not exist. Did you mean train.py?"),
        ("bad.py", "bad.py:2 is not valid Python: '(' was never closed"),
        ("python train.py", "it must be the script's path alone"),
        ("train.py --lr 3", "its arguments under script.args"),
    ],
)
def test_a_script_that_cannot_start_is_one_error(refusal, folder, task, message):
    (folder / "bad.py").write_text("a = 1\nprint(\n")
    [line] = refusal(config("script: {args: {a: 1}}", task)).splitlines()
    assert line.startswith("configs/x.yaml:1: task: ")
    assert message in line


def test_nothing_has_a_default_that_would_override_the_script(load):
    empty = {"model": {}, "data": {}, "training": {}, "script": {"args": {}, "env": {}}}
    assert dict(load(config()).settings({})) == empty


@pytest.mark.parametrize(
    "text",
    [
        "007",
        "1.10",
        "no",
        "3",
        "3.0",
        "-0",
        "+1",
        "1e5",
        "1_000",
        "0x1F",
        "123e999",
        ".5",
        "1.0e-5",
        ".inf",
        "1:30",
    ],
)
def test_a_value_prints_as_it_was_written(load, text):
    written = f"script:\n  args: {{a: {text}}}\n  env: {{A: {text}}}\nparameters: {{script.args.b: [{text}]}}"
    loaded = load(config(written), f"script.env.B={text}")
    settings = loaded.settings({"script.args.b": loaded.config.parameters["script.args.b"].values[0]})
    assert {str(settings[f"script.{key}"]) for key in ("args.a", "args.b", "env.A", "env.B")} == {text}


def test_numbers_booleans_and_ranges_keep_their_meaning(load, monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    loaded = load(
        config(
            "script:\n  args: {lr: 1e-5, a: True, b: '', c: null, d: ~/x}\n  env: {A: True, B: '', C: 2}\n"
            "parameters: {script.args.n: {min: 1, max: 4}, script.env.X: {min: 0.10, max: 1e1}}"
        )
    )
    assert loaded.settings({})["script"] == {
        "args": {"lr": 1e-5, "a": True, "b": "", "c": None, "d": "/home/me/x"},
        "env": {"A": "True", "B": "", "C": 2},
    }
    assert [each.integer for each in loaded.config.parameters.values()] == [True, False]


def test_a_dotted_name_is_the_nested_one(load):
    loaded = load(config("script: {args: {optim.lr: 1, optim: {b: 2}, optim.c: 3}}"), "script.args.optim.c=4")
    assert loaded.settings({"script.args.optim.lr": 5})["script.args"] == {"optim": {"lr": 5, "b": 2, "c": 4}}


def test_a_list_is_kept_and_named_arguments_stand_beside_it(load):
    loaded = load(
        config(
            "script: {args: [--n, 007, null, '', 1e-5, ~/x, true, a=1]}\n"
            "parameters: {script.args.a: [1, 2], script.args.+b: {values: [1], when: {script.args.a: 3}}}"
        ),
        "script.args.a=3",
    )
    assert loaded.settings({"script.args.+b": 1})["script"] == {
        "args": {"a": 3, "+b": 1},
        "env": {},
        "argv": ["--n", "007", "null", "", "1e-5", "~/x", "true", "a=1"],
    }
    assert list(loaded.config.parameters) == ["script.args.+b"]


def test_what_a_script_takes_beside_its_section(load, folder):
    loaded = load(
        config(
            "model: {kernels: yes}\ndata: {files: {rows: train.csv}}\ntraining: {beta: 0.1}\n"
            "script: {args: {output_dir: out, beta: null}}\n"
            "parameters: {training.loss_type: [ipo], script.args.gradient_accumulation_steps: [1, 2]}"
        )
    )
    settings = loaded.settings({"training.loss_type": "ipo"})
    assert settings["training"] == {"beta": 0.1, "loss_type": "ipo"}
    assert (settings["model.kernels"], settings["data.files.rows"]) == (True, str(folder / "train.csv"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model: bert", "model.name: a script loads its own model"),
        ("parameters: {data.max_length: [1]}", "Use script.args.max_length for its command line"),
        ("parameters: {margin: [1]}", "or script.env.MARGIN for its environment"),
        ("parameters: {learning_rate: [1]}", "For its Trainer, use training.learning_rate"),
        ("parameters: {data.files.a: [train.csv]}", "Sweep the argument or variable that names them"),
        ("parameters: {script.args: [[a], [b]]}", "a whole section cannot be swept"),
        ("parameters: {script.arg.a: [1]}", "Did you mean args?"),
        ("training: {output_dir: x}", "the sweep owns this setting"),
        ("script: {args: --lr 3}", "it must be a mapping, as in"),
        ("script: {args: {--lr: 3}}", "no spaces, = or leading dashes"),
        ("script: {args: [a, {b: 1}]}", "each item must be one value"),
        ("script: {args: {a: 1, a.b: 2}}", "Keep one, or give script.args as a list"),
        ("script:\n  args:\n    lr: 0,01", "a number cannot hold a comma"),
        ("script: {env: {A: [1]}}", "a variable has one value"),
        ("script: {env: {A-B: 1}}", "a variable's name has only"),
        ("script: {env: {CUDA_VISIBLE_DEVICES: 0}}", "the sweep owns this variable. Use resources.gpus"),
        ("parameters: {script.env.RANK: [4, 8]}", "the sweep owns this variable"),
        ("parameters: {script.env.SEED: [1, 2]}\nsearch: {finalists: 1}", "script.env.SEED cannot be swept"),
        ("parameters: {script.env.HF_TOKEN: [a, b]}", "this looks like a secret"),
        ("parameters: {script.args.save_strategy: [a, b]}", "every trial would be the same"),
        ("script: {args: {beta: 1}}\nparameters: {training.beta: [1]}", "training.beta would overrule"),
        ("script: {args: [--learning-rate, 1]}\ntraining: {learning_rate: 0}", "the script's learning-rate"),
        ("script: {args: [--bf16]}\ntraining: {bf16: false}", "training.bf16 would overrule"),
        ("script: {args: [gradient_accumulation_steps=2]}\ntraining: {batch_size: 8}", "batch_size would"),
        ("parameters: {script.args.per_device_train_batch_size: [1], training.batch_size: [2]}", "Keep one"),
    ],
)
def test_refusals(refusal, text, message):
    [line] = refusal(config(text)).splitlines()
    assert message in line


def test_the_overridden_arguments_are_those_that_a_trial_overrides():
    assert set(arguments._SET_BY_THE_SWEEP) - set(OVERRIDDEN) == {"gradient_accumulation_steps"}


def test_a_variable_that_comes_too_late_gets_a_warning(load):
    [warning] = load(config("script: {env: {PYTHONPATH: x}}")).warnings
    assert "script.env.PYTHONPATH: Python reads this as it starts" in warning


def test_other_tasks_have_no_such_section_but_may_have_such_a_key(load, refusal):
    assert "only a script takes this section" in refusal("script: {args: {a: 1}}")
    assert "script" not in load().resolved()
    loaded = load(config("parameters: {script: [latin, greek]}", "a:build"), "script=greek")
    assert loaded.settings({})["script"] == "greek"
    assert "script" not in loaded.resolved()


@pytest.mark.parametrize(
    ("text", "overrides"),
    [
        ("env: {HF_TOKEN: XX, SLACK_TOKEN: XX, AWS_SECRET_ACCESS_KEY: XX, DB_PASSWORD: 4711}", []),
        (f"env: {{WANDB_KEY: XX{KEY}, OTHER: hf_XX{KEY}, DB: 'postgresql://me:XX@host/db'}}", []),
        ("args: {hub_token: XX, token: XX, logger: {api-key: XX}}", []),
        ("args: [--hub_token, XX, --token=XX, +wandb.api_key=XX, --password, XX=]", []),
        ("args: [a]", ["script.args.hub_token=XX"]),
    ],
)
def test_secrets_reach_the_script_but_no_record(load, text, overrides):
    loaded = load(config(f"script: {{{text}}}"), *overrides)
    settings = dict(loaded.settings({}))
    assert "XX" in json.dumps(settings)
    stored = json.dumps([loaded.resolved(), without_secrets(settings)]).replace(str(loaded.path.parent), "")
    assert "XX" not in stored
    assert "4711" not in stored
    assert load(json.dumps(loaded.resolved()).encode()).resolved() == loaded.resolved()


def test_a_message_names_the_users_paths_and_not_a_trials(load):
    view = f"/tmp/sweep-{'a' * 16}/sweep-{'0' * 16}/mirror"
    message = f"org/model is not in {view}/home/a, nor in '{view}/b'"
    assert load(config("script: {}")).redact(message) == "org/model is not in /home/a, nor in '/b'"


def test_what_only_sounds_like_a_secret_is_recorded(load):
    script = {
        "args": {"pad_token": "[PAD]", "text_key": "sentence1", "use_auth_token": True, "max_token": 5},
        "env": {"EOS_TOKEN": "eos", "IMAGE_TOKEN": "<image>", "REVISION": KEY},
    }
    assert load(config(f"script: {json.dumps(script)}")).resolved()["script"] == script
