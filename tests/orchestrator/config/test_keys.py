import pickle

import pytest

from trials.spec import DataSource, HubSource, MemorySpec


def test_defaults(load, folder):
    loaded = load()
    config = loaded.config
    assert (loaded.path, loaded.warnings) == (folder / "x.yaml", [])
    assert (config.name, config.output_dir, config.keep_models) == ("x", folder / "sweeps", 3)
    assert (config.metric.name, config.metric.goal) == ("accuracy", "maximize")
    assert (config.search.method, config.search.max_trials, config.scheduler.type) == ("grid", 1, "none")
    assert dict(config.resources) == {
        "cpus": 1,
        "gpus": None,
        "accelerator": None,
        "workers": 1,
        "tiers": [],
        "max_concurrent": None,
    }
    assert config.mlflow.tracking_uri == f"sqlite:///{folder}/sweeps/mlflow.db"
    assert config.mlflow.experiment == "x"
    assert loaded.memory() == MemorySpec()
    assert loaded.data_source({}) == DataSource(str(folder), {"train": str(folder / "train.csv")})
    settings = loaded.settings({})
    assert settings["model"] == {
        "name": "org/tiny",
        "revision": None,
        "config": {},
        "tokenizer": {},
        "lora": None,
        "quantization": None,
        "kernels": False,
    }
    assert settings["training"] == {"batch_size": 32, "class_weights": None}
    assert settings["data.max_length"] == 128
    assert "data.prefix" not in settings


def test_a_loaded_config_can_be_sent_to_another_process(load):
    loaded = load("training: {learning_rate: 1e-3}")
    assert pickle.loads(pickle.dumps(loaded)).config.training.learning_rate == 0.001


def test_values_take_their_fields_types(load):
    loaded = load(
        "training: {learning_rate: 1e-5, num_train_epochs: '2', max_steps: 1e3, bf16: yes,\n"
        "  eval_strategy: no, logging_steps: 10, warmup_steps: 0.1, lr_scheduler_kwargs: {num_cycles: 2}}\n"
        "memory: {limit: 1.5 GiB, allow_inexact: yes, on_oom: shrink, min_batch_size: 4}"
    )
    assert repr(loaded.settings({})["training"]) == repr(
        {
            "batch_size": 32,
            "learning_rate": 1e-5,
            "num_train_epochs": 2.0,
            "max_steps": 1000,
            "bf16": True,
            "eval_strategy": "no",
            "logging_steps": 10,
            "warmup_steps": 0.1,
            "lr_scheduler_kwargs": {"num_cycles": 2},
            "class_weights": None,
        }
    )
    assert loaded.memory() == MemorySpec(4, 3 * 2**29, "shrink", True)


@pytest.mark.parametrize("name", ["sgd", "lamb", "torch.optim:RAdam", "torch.optim.RAdam"])
def test_optimizers(load, name):
    assert load(f"training:\n  optim: {name}").settings({})["training.optim"] == name


def test_hub_data_and_reading_options(load, folder):
    loaded = load("data: {hub: {name: org/set, splits: {validation: dev}}, delimiter: tab, decimal: ','}")
    hub = HubSource("org/set", splits={"validation": "dev"})
    assert loaded.data_source({}) == DataSource(str(folder), hub=hub, delimiter="\t", decimal=",")


def test_local_folders_start_at_the_config_or_at_home(load, folder, monkeypatch):
    (folder / "tiny").mkdir()
    monkeypatch.setenv("HOME", str(folder.parent))
    config = load("model: tiny\ndata: {hub: ~/configs/tiny}\noutput_dir: ../out").config
    assert config.model.name == config.data.hub.name == str(folder / "tiny")
    assert config.output_dir == folder.parent / "out"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("trainig: {}", "trainig: no such setting. Did you mean training?"),
        ("learning_rate: 1", "learning_rate: no such setting. Did you mean training.learning_rate?"),
        ("training.seed: 1", "training.seed: no such setting. Nest the keys"),
        ("search: {seed:1}", "search.seed:1: no such setting. Put a space after the colon"),
        ("name: a/b", "name: 'a/b' cannot be part of a folder's name"),
        ("task: text-clasification", "task: no task named 'text-clasification'. Did you mean text-class"),
        ("task: my.py:build", "task: got 'my.py:build', but it must be module:function"),
        ("keep_models: true", "keep_models: got 'true', but it must be a whole number"),
        ("keep_models: 1.5", "keep_models: got 1.5, but it must be a whole number"),
        ("tensorboard: 1", "tensorboard: got 1, but it must be true or false"),
        ("output_dir: train.csv/out", "output_dir: FOLDER/train.csv is a file, but it must be a folder"),
        ("model:", "model: got no value, but it must be a mapping"),
        ("model: ./gone", "model.name: FOLDER/gone does not exist"),
        ("model: {revision: main}", "model.name: this key is required"),
        ("model: {name: a, lora: {rank: 0}}", "model.lora.rank: got 0, but it must be at least 1"),
        ("model: {name: a, generation: {}}", "model.generation: the task text-classification does not take"),
        (
            "data: {files: trian.csv}",
            "data.files.train: FOLDER/trian.csv does not exist. Did you mean train.csv?",
        ),
        ("data: {files: " + "x" * 300 + "}", "data.files.train: cannot use the path"),
        ("data: {}", "data: give exactly one of files, hub and loader, but got none"),
        ("data: {hub: a, loader: 'm:f'}", "data: give exactly one of files, hub and loader, but got hub and"),
        (
            "data: {hub: a, loader_kwargs: {n: 1}}",
            "data.loader_kwargs: these are the arguments of data.loader",
        ),
        (
            "data: {hub: {name: a, splits: {tests: t}}}",
            "data.hub.splits.tests: no such setting. Did you mean",
        ),
        (
            "data: {hub: a, columns: {labels: y}}",
            "data.columns.labels: the task text-classification has no such role. Did you mean label?",
        ),
        ("data: {hub: a, encoding: rot13}", "data.encoding: no text encoding named 'rot13'"),
        ("data: {hub: a, delimiter: ab}", "data.delimiter: got 'ab', but data.delimiter must be tab, or one"),
        (
            "data: {hub: a, max_rows: 5.000}",
            "data.max_rows: got 5.000, but it must be a whole number in digits",
        ),
        ("training: {margin: 1}", "training.margin: the task text-classification does not take this setting"),
        ("training: {batch_size: }", "training.batch_size: got no value, but it must be a whole number"),
        ("training: {seed: [1, 2]}", "training.seed: got a list, but it must be a whole number. To sweep it"),
        ("training: {learning_rate: -1}", "training.learning_rate: got -1, but it must be at least 0"),
        (
            "training: {learning_rate: .nan}",
            "training.learning_rate: got '.nan', but a number must be finite",
        ),
        ("training: {num_train_epochs: 0}", "training.num_train_epochs: got 0, but it must be above 0"),
        (
            "training: {eval_steps: 2.5}",
            "training.eval_steps: got 2.5, but it must be a whole number of steps",
        ),
        ("training: {max_steps: 0}", "training.max_steps: got 0, but it must be at least 1, or -1"),
        (
            "training: {eval_strategy: epochs}",
            "training.eval_strategy: 'epochs' is not a choice. Did you mean",
        ),
        ("training: {optim: adamw_troch}", "training.optim: no optimizer named 'adamw_troch'. Did you mean"),
        ("training: {fp16: true, bf16: true}", "training.fp16: a trial cannot have both bf16 and fp16 true"),
        ("training: {warmup_ratio: 0.1}", "training.warmup_ratio: use training.warmup_steps"),
        ("training: {evaluation_strategy: no}", "training.evaluation_strategy: use training.eval_strategy"),
        ("training: {deepspeed: a.json}", "training.deepspeed: sharded training (FSDP, DeepSpeed) is not"),
        (
            "metric: eval_acuracy",
            "metric.name: the task text-classification has no metric 'acuracy'. Did you",
        ),
        ("search: {max_trials: 100001}", "search.max_trials: got 100001, but it must be at most 100000"),
        ("scheduler: {reduction_factor: 1}", "scheduler.reduction_factor: got 1, but it must be above 1"),
        ("memory: {limit: 300}", "memory.limit: '300' is not an amount of memory. Write a size and a unit"),
        ("memory:\n  limit: 1,5GB", "memory.limit: got '1,5GB', but a number cannot hold a comma"),
        ("resources: {gpus: 2}", "resources.gpus: got 2, but a worker uses at most one GPU"),
        ("resources: {gpus: all}", "resources.gpus: got 'all', but it must be a number or 'auto'"),
        ("resources: {gpus: -1}", "resources.gpus: got -1, but it must be at least 0"),
        ("resources: {workers: 2, gpus: 0.5}", "resources.workers: several workers cannot run on fractions"),
        ("resources: {tiers: [{gpu: 1}]}", "resources.tiers.gpu: no such setting. Did you mean gpus?"),
        ("storage: ftp://host/sweeps", "storage: ftp:// is not supported"),
    ],
)
def test_a_bad_key_gets_one_line(refusal, folder, text, message):
    [line] = refusal(text).replace(str(folder), "FOLDER").splitlines()
    assert line.startswith(f"configs/x.yaml:{len(text.splitlines())}: {message}")


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("per_device_train_batch_size", "Use training.batch_size"),
        ("gradient_accumulation_steps", "Use training.batch_size"),
        ("auto_find_batch_size", "memory.on_oom"),
        ("output_dir", "top-level output_dir"),
        ("save_total_limit", "keep_models"),
        ("report_to", "tensorboard: true"),
        ("metric_for_best_model", "Use metric.name"),
        ("use_cpu", "resources.gpus: 0"),
        ("ddp_backend", "use resources"),
    ],
)
def test_fields_that_the_sweep_owns(refusal, name, advice):
    for text in (f"training: {{{name}: 1}}", f"parameters: {{training.{name}: [1]}}"):
        message = refusal(text)
        assert f"training.{name}: the sweep owns this setting" in message
        assert advice in message


def test_every_error_is_reported_in_line_order(refusal):
    text = "metric: f2\ntraining:\n  seed: x\n  bf16: 2\nparameters:\n  training.learnig_rate: [1]\ndata: {}"
    lines = refusal(text).splitlines()
    assert [line.split(":")[1] for line in lines] == ["1", "3", "4", "6", "7"]
    assert lines[3] == (
        "configs/x.yaml:6: parameters.training.learnig_rate: no such setting. Did you mean learning_rate?"
    )


def test_required_keys(refusal):
    keys = [line.split(": ")[1] for line in refusal(b"name: a").splitlines()]
    assert keys == ["task", "model", "data", "parameters"]


def test_task_options(load, refusal):
    settings = load("task: seq2seq\nmodel: {name: a, generation: {num_beams: 4, do_sample: no}}").settings({})
    assert settings["model.generation"] == {"num_beams": 4, "do_sample": False}
    assert (settings["data.prefix"], settings["data.max_target_length"]) == ("", 128)
    settings = load("task: dual-encoder").settings({})
    assert settings["training"] == {"batch_size": 32, "margin": 0.3, "similarity_scale": 20.0}
    assert "Did you mean num_beams?" in refusal("task: seq2seq\nmodel: {name: a, generation: {num_beam: 4}}")


def test_metric_goals(load):
    assert dict(load("metric: eval_loss").config.metric) == {
        "name": "loss",
        "goal": "minimize",
        "target": None,
    }
    loaded = load("metric: {name: loss, goal: maximize}")
    assert loaded.config.metric.goal == "maximize"
    assert loaded.warnings == [
        "configs/x.yaml:1: metric.goal: the usual goal for loss is minimize, so the worst trial will win"
    ]


def test_later_errors_point_at_the_keys_source(load):
    loaded = load(
        "data:\n  hub: a\n  max_length: 8\n  seed: 1\nparameters:\n  data.max_length: [16]", "data.max_rows=5"
    )
    keys = ("data.seed", "data.columns.text", "data.max_length", "data.max_rows")
    assert [str(loaded.error(key, "bad")) for key in keys] == [
        "configs/x.yaml:4: data.seed: bad",
        "configs/x.yaml:1: data.columns.text: bad",
        "configs/x.yaml:6: data.max_length: bad",
        "configs/x.yaml: --set data.max_rows: bad",
    ]


@pytest.mark.parametrize("task", ["text-classification", "script:build"])
@pytest.mark.parametrize(
    ("written", "names"),
    [
        ("{train: .}", ""),
        ("{train: '*.csv'}", "*.csv"),
        ("{train: [train.csv, 'd?v.csv']}", ["train.csv", "d?v.csv"]),
        ("[train.csv, dev.csv]", ["train.csv", "dev.csv"]),
    ],
)
def test_shards_are_made_absolute_and_left_unexpanded(load, folder, task, written, names):
    loaded = load(f"task: {task}\ndata: {{files: {written}}}", "data.files.test=dev.csv")
    train = str(folder / names) if isinstance(names, str) else [str(folder / name) for name in names]
    assert loaded.settings({})["data.files"] == {"train": train, "test": str(folder / "dev.csv")}


@pytest.mark.parametrize(
    ("written", "message"),
    [
        ("'*.tsv'", "nothing matches"),
        ("[]", "the list is empty"),
        ("[train.csv, gone.csv]", "gone.csv does not exist"),
        ("[train.csv, null]", "got no value"),
    ],
)
def test_bad_shards(refusal, written, message):
    assert message in refusal(f"data: {{files: {{train: {written}}}}}")


def test_positions_and_label_names_reach_the_source(load):
    data = "{files: train.csv, header: no, columns: {text: 2, label: 1}, labels: [-1, no, O]}"
    source = load(f"data: {data}").data_source({})
    assert (source.header, source.columns) == (False, {"text": "2", "label": "1"})
    assert source.labels == ["-1", "no", "O"]
