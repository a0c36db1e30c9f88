import dataclasses
import math
from pathlib import Path

import pytest
from transformers import TrainingArguments

from orchestrator.config.loader import load_config
from orchestrator.config.schema.search_space import Choice, Range
from orchestrator.config.schema.training_arguments import refusal, training_fields
from orchestrator.converting.conversion import convert
from orchestrator.converting.training_fields import FIELDS, OVERRULED, RENAMED
from tests.support import command
from trials.errors import InputError

PARSER = "from transformers import HfArgumentParser\nHfArgumentParser(TrainingArguments)\n"
START = ["${env}", "${interpreter}", "${program}"]
BATCH, ACCUMULATION = "per_device_train_batch_size", "gradient_accumulation_steps"
EXAMPLE = """\
program: train.py
name: "glue: mrpc"
project: demo
entity: someone
method: bayes
run_cap: 30
metric: {name: eval/accuracy, goal: maximize, target: 0.9}
early_terminate: {type: hyperband, max_iter: 27, s: 2}
command:
  - ${env}
  - python3
  - ${program}
  - --do_train
  - --output_dir
  - out
  - --overwrite_output_dir
  - --gradient_accumulation_steps=2
  - --fp16
  - ${args}
parameters:
  model_name_or_path: {value: org/tiny}
  learning_rate: {distribution: log_uniform_values, min: 1e-5, max: 1e-3}
  num_train_epochs: {min: 2, max: 5}
  per_device_train_batch_size: {values: [8, 16]}
  warmup_ratio: {min: 0.0, max: 0.2}
  evaluation_strategy: {value: epoch}
  max_seq_length: {values: [64, 128]}
  lowercase: {values: [yes, off]}
  margin: {values: [1e-5, 3e6]}
"""


def test_a_sweep_of_an_example_script(converted):
    result = converted(EXAMPLE, PARSER)
    assert result.loaded.config.parameters == {
        "training.batch_size": Choice([16, 32]),
        "training.learning_rate": Range(1e-5, 1e-3, log=True),
        "training.num_train_epochs": Range(2, 5, step=1),
        "training.warmup_steps": Range(0, 0.2),
        "script.args.max_seq_length": Choice([64, 128]),
        "script.args.lowercase": Choice([True, False]),
        "script.args.margin": Choice([1e-5, 3000000]),
    }
    del result.tree["parameters"]
    assert result.tree == {
        "name": "glue- mrpc",
        "task": "train.py",
        "script": {"args": {"do_train": True, "output_dir": "out", "model_name_or_path": "org/tiny"}},
        "training": {"fp16": True, "eval_strategy": "epoch"},
        "metric": {"name": "accuracy", "goal": "maximize", "target": 0.9},
        "search": {"method": "gp", "max_trials": 30},
        "scheduler": {"type": "asha", "grace_epochs": 3, "reduction_factor": 3},
        "mlflow": {"experiment": "demo"},
    }
    places = [tuple(note.split(": ")[:2]) for note in result.notes.splitlines()]
    lines = {2: "name", 4: "entity", 5: "method", 8: "early_terminate", 14: "command", 16: "command"}
    assert places == [(f"wandb.yaml:{line}", key) for line, key in lines.items()]


def test_the_command_prints_the_config_and_the_notes_without_torch(tmp_path):
    (path := tmp_path / "wandb.yaml").write_text(EXAMPLE)
    result, expected = command("convert", str(path), python=("-X", "importtime")), convert(path)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert (result.returncode, result.stdout) == (0, f"{expected.text}\n")
    assert all(f"warning: {note}\n" in result.stderr for note in expected.notes)
    assert "typer" in imported and not imported & {"torch", "transformers", "ray", "mlflow"}


@pytest.mark.parametrize("locations_only", [False, True])
def test_loading_a_wandb_file_points_to_convert(tmp_path, locations_only):
    (path := tmp_path / "wandb.yaml").write_text(EXAMPLE)
    with pytest.raises(InputError, match=f"is a W&B sweep file.*orchestrator convert {path}"):
        load_config(path, locations_only=locations_only)


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("", "x.yaml: this is no W&B sweep file"),
        ("method: grid\nparameters: [a]", "x.yaml: this is no W&B sweep file"),
        ("task: train.py\nparameters: {}", "x.yaml: this is a config already"),
        ("method: grid\nparameters:\n\ta: 1", "x.yaml:3: found a tab"),
    ],
)
def test_other_files_are_refused(tmp_path, text, problem):
    (tmp_path / "x.yaml").write_text(text)
    with pytest.raises(InputError, match=problem):
        convert(tmp_path / "x.yaml")


def test_the_tables_agree_with_the_installed_trainer():
    installed = {field.name for field in dataclasses.fields(TrainingArguments)}
    assert {*FIELDS, *(name for name, _ in RENAMED.values())} <= set(training_fields())
    assert not installed & set(RENAMED)
    assert all(map(refusal, OVERRULED.split()))


def spread(distribution, **numbers):
    return {"distribution": distribution, **numbers}


@pytest.mark.parametrize(
    ("entry", "expected", "note"),
    [
        ({"min": 1, "max": 4}, Range(1, 4, integer=True), None),
        ({"min": 1, "max": 4.0}, Range(1, 4), None),
        (spread("uniform", min=0, max=1), Range(0, 1), None),
        (
            spread("log_uniform", min=math.log(1e-5), max=math.log(0.1)),
            Range(1e-5, 0.1, log=True),
            "exponents",
        ),
        (spread("log_uniform", min=1e-5, max=1e-3), Range(1.00001, 1.0010005, log=True), "meant as values"),
        (spread("inv_log_uniform", min=0, max=math.log(100)), Range(0.01, 1, log=True), "exponents"),
        (spread("inv_log_uniform_values", min=0.1, max=2), Range(0.1, 2, log=True), None),
        (spread("q_uniform", min=0.12, max=0.5, q=0.1), Range(0.1, 0.5, step=0.1), "approximated"),
        (spread("q_uniform", min=10, max=70, q=16), Range(16, 64, integer=True, step=16), "approximated"),
        (spread("q_log_uniform_values", min=1, max=512), Range(1, 512, log=True, integer=True), None),
        (spread("q_log_uniform_values", min=8, max=32, q=8), Choice([8, 16, 24, 32]), "approximated"),
        (spread("q_log_uniform", min=0, max=math.log(3)), Choice([1, 2, 3]), "approximated"),
        (spread("normal"), Range(-2, 2), "central 95%"),
        (spread("q_normal", mu=10, sigma=2, q=2), Range(6, 14, integer=True, step=2), "central 95%"),
        (spread("log_normal", sigma=math.log(10)), Range(0.01, 100, log=True), "central 95%"),
        (spread("beta"), Range(0, 1), None),
        (spread("beta", a=2), Range(0.158113883, 0.9874208829), "central 95%"),
        ({"values": [1, 2, 3], "probabilities": [0.5, 0, 0.5]}, Choice([1, 3]), None),
        ({"values": [1, 2], "probabilities": [0.9, 0.1]}, Choice([1, 2]), "probabilities are left out"),
        ({"values": [1, True, 1.0]}, Choice([1, True]), "listed twice"),
        ({"values": [1, 2], "min": 1}, Choice([1, 2]), "x.min: left out"),
        (spread("loguniform", min=1, max=2), None, "Did you mean log_uniform?"),
        (spread("log_uniform", min=1, max=4096), None, "too large"),
        ({"min": 2, "max": 1}, None, "min is above max"),
    ],
)
def test_a_distribution(converted, entry, expected, note):
    result = converted({"method": "random", "run_cap": 5, "parameters": {"x": entry}}, "")
    assert result.loaded.config.parameters.get("script.args.x") == expected
    assert note in result.notes if note else not result.notes


def test_a_grid_has_wandbs_points_and_stops_no_trial(converted):
    parameters = {"a": {"min": 1, "max": 3}, "b": spread("q_uniform", min=0.1, max=0.5, q=0.1)}
    result = converted({"parameters": parameters}, "")
    assert (result.loaded.config.search.max_trials, result.loaded.config.scheduler.type) == (3 * 4, "none")
    assert "it ends at 0.4" in result.notes


def test_a_random_search_without_a_cap_or_early_termination(converted):
    result = converted({"method": "random", "parameters": {"a": {"min": 1, "max": 300}}}, "")
    assert (result.loaded.config.search.max_trials, result.loaded.config.scheduler.type) == (20, "none")
    assert "without run_cap" in result.notes


def test_hyperbands_iterations_are_no_epochs_if_evaluations_come_by_steps(converted):
    sweep = {"early_terminate": {"type": "hyperband", "min_iter": 20, "eta": 2}}
    assert converted(sweep).tree["scheduler"] == {"type": "asha", "grace_epochs": 20, "reduction_factor": 2}
    result = converted(sweep | {"parameters": {"eval_strategy": {"value": "steps"}}})
    assert result.tree["scheduler"]["grace_epochs"] == 1 and "first band, at 20" in result.notes


@pytest.mark.parametrize(
    ("logged", "name", "is_noted"),
    [
        ("eval/f1", "f1", False),
        ("eval_f1", "f1", False),
        ("val_loss", "loss", True),
        ("train/loss", "loss", True),
    ],
)
def test_a_metric_is_trainers_and_minimized_by_default(converted, logged, name, is_noted):
    result = converted({"metric": {"name": logged}}, "")
    assert (result.loaded.config.metric.name, result.loaded.config.metric.goal) == (name, "minimize")
    assert ("metric.name" in result.notes) == is_noted


@pytest.mark.parametrize(
    ("words", "task", "args", "note"),
    [
        ([*START, "--n", "007", "-1", "--b=", "${args}"], "train.py", {"n": ["007", -1], "b": ""}, None),
        ([*START, "a.json", "-v", "${args}"], "train.py", ["a.json", "-v", "--x=1"], None),
        ([*START, "--a", 1, "--a", 2, "${args}"], "train.py", ["--a", "1", "--a", "2", "--x=1"], None),
        ([*START, "--cfg", "c", "${args_no_hyphens}", "y=2"], "train.py", ["--cfg", "c", "y=2", "x=1"], None),
        ([*START, "${args_append_hydra}"], "train.py", ["+x=1"], None),
        ([*START, "--x", 5, "${args_no_equals}"], "train.py", None, "parameters.x sets it later"),
        ([*START, "${args_no_boolean_flags}"], "train.py", None, "a false parameter"),
        ([*START, "--json", "${args_json}"], "train.py", None, "--json ${args_json} is left out"),
        ([*START, "${arg}"], "train.py", None, "only to wandb.config"),
        (["python", "-m", "pkg.fit", "${args}"], "pkg/fit.py", None, "runs as the file pkg/fit.py"),
        (["accelerate", "launch", "-m", "fit", "${args}"], "fit.py", None, "that of one process"),
        (["python", "-m", "torch.distributed.run", "fit.py", "${args}"], "fit.py", None, "starts the script"),
        (["bash", "run.sh", "${args}"], "fit.py", None, "run.sh is no Python file"),
        (["trl", "sft", "${args}"], "train.py", None, "Set it to your training script"),
    ],
)
def test_a_command(converted, words, task, args, note):
    Path("run.sh").write_text('# Was old.py\npython fit.py "$@"\n')
    result = converted({"command": words, "parameters": {"x": {"values": [1, 2]}}}, "")
    assert (result.tree["task"], result.args) == (task, args)
    assert result.tree["parameters"] == {"script.args.x": [1, 2]}
    assert note in result.notes if note else not result.notes


def test_a_flag_after_the_parameters_overrules_one(converted):
    result = converted({"command": [*START, "${args}", "--x", 5], "parameters": {"x": {"values": [1, 2]}}})
    assert (result.args, result.tree["parameters"]) == ({"x": 5}, {})
    assert "parameters.x: x is left out here: command sets it later" in result.notes


def test_only_envvar_becomes_a_variable_and_no_comment_breaks_out(converted, monkeypatch):
    monkeypatch.setenv("ROOT", "/data")
    text = "${HOME} $${x} #: \"'\\\n\u2028é\x1b"
    words = ["${env}", "A=${envvar:ROOT}", "OMP_NUM_THREADS=4", "${program}", "--b=${envvar:ROOT}/${c}"]
    breakout = "a\nkeep_models: 1\rkeep_models: 1\u2028keep_models: 1\x85keep_models: 1"
    sweep = {"command": [*words, "${args}"], "description": breakout, breakout: 1, "project": text}
    result = converted(sweep | {"parameters": {"t": {"value": text}, "no": {"value": "1.10"}}})
    script = {"args": {"b": "/data/${c}", "t": text, "no": "1.10"}, "env": {"A": "/data"}}
    assert result.loaded.settings({})["script"] == script
    assert result.loaded.config.mlflow.experiment == text and "keep_models" not in result.tree
    assert "OMP_NUM_THREADS is left out" in result.notes


def test_nested_parameters_get_dotted_names(converted):
    inner = {"beta": {"values": [0.9, 0.99]}, "schedule": {"parameters": {"kind": {"value": "flat"}}}}
    result = converted({"parameters": {"optimizer": {"parameters": inner}}})
    assert result.args == {"optimizer": {"schedule": {"kind": "flat"}}}
    assert result.tree["parameters"] == {"script.args.optimizer.beta": [0.9, 0.99]}


def test_a_list_is_one_word_for_a_script_that_parses_it(converted):
    sweep = {"parameters": {"sizes": {"value": [1, 2]}}}
    assert converted(sweep, "parser.add_argument('--sizes', type=json.loads)").args == {"sizes": "[1, 2]"}
    assert converted(sweep, "print(wandb.config.sizes)").args == {"sizes": [1, 2]}


OPTION = "parser.add_argument('--learning_rate', default=1)\n"
HANDED_ON = "TrainingArguments(learning_rate=args.learning_rate)\n"


@pytest.mark.parametrize(
    ("script", "section"),
    [
        (None, "training"),
        (PARSER + "print(training_args.learning_rate)", "training"),
        (OPTION + HANDED_ON, "training"),
        ("SFTConfig(learning_rate=float(wandb.config['learning_rate']))", "training"),
        (OPTION.replace("default=1", "required=True") + HANDED_ON, "script.args"),
        (OPTION + HANDED_ON + "AdamW(lr=args.learning_rate)", "script.args"),
        (PARSER + "training_args.learning_rate *= 2", "script.args"),
        (OPTION + "train(args)", "script.args"),
        ("AdamW(lr=wandb.config.get('learning_rate'))", "script.args"),
        (PARSER + "class Own:\n    learning_rate: float = field(metadata={})", "script.args"),
        ("def main(learning_rate):\n    TrainingArguments(learning_rate=learning_rate)", "script.args"),
        ("from options import parser\n" + HANDED_ON, "script.args"),
    ],
)
def test_a_name_of_trainers_stays_with_a_script_that_needs_it(converted, script, section):
    Path("options.py").write_text("raise SystemExit\nparser.add_argument('--learning-rate', required=True)")
    result = converted({"parameters": {"learning_rate": {"values": [0.1, 0.2]}}}, script)
    assert result.tree["parameters"] == {f"{section}.learning_rate": [0.1, 0.2]}
    assert ("stays under script.args" in result.notes) == (section != "training")
    assert ("could not be read" in result.notes) == (script is None)


def test_epochs_do_not_replace_the_scripts_own_limit_on_steps(converted):
    script = "TrainingArguments(num_train_epochs=args.num_train_epochs, max_steps=100)"
    assert converted({"parameters": {"num_train_epochs": {"value": 2}}}, script).args == {
        "num_train_epochs": 2
    }


def test_warmup_steps_overrule_the_ratio_unless_they_are_zero(converted):
    for steps, expected in ((0, 0.1), (50, 50)):
        result = converted({"parameters": {"warmup_steps": {"value": steps}, "warmup_ratio": {"value": 0.1}}})
        assert (result.tree["training"], result.args) == ({"warmup_steps": expected}, None)


@pytest.mark.parametrize(
    ("parameters", "words", "script", "expected"),
    [
        ({BATCH: [8, 16], ACCUMULATION: [1, 2]}, START, PARSER, [8, 16, 32]),
        ({ACCUMULATION: [1, 2]}, START, PARSER, [8, 16]),
        ({ACCUMULATION: [1, 2]}, [*START, f"--{BATCH}", 3], None, [3, 6]),
        ({BATCH: [4, 8]}, ["torchrun", "--nproc_per_node", 4, "${program}"], PARSER, [16, 32]),
        ({BATCH: [4, 8]}, START, f"TrainingArguments({BATCH}=args.{BATCH}, {ACCUMULATION}=3)", [12, 24]),
        ({BATCH: [4, 8]}, START, f"TrainingArguments({BATCH}=args.{BATCH}, {ACCUMULATION}=64 // n)", None),
        ({BATCH: [4, 8]}, START, f"{PARSER}training_args.{ACCUMULATION} = 64 // n", None),
        ({ACCUMULATION: [1, 2], "batch_size": [4]}, START, None, None),
        ({BATCH: [4, 8]}, [*START, "--config", "sft.yaml"], "TrlParser(SFTConfig)", None),
        ({BATCH: {"min": 2, "max": 4}, ACCUMULATION: [4]}, START, PARSER, {"min": 8, "max": 16, "step": 4}),
    ],
)
def test_the_batch_size_is_the_product_of_known_factors(converted, parameters, words, script, expected):
    entries = {
        name: {"values": each} if isinstance(each, list) else each for name, each in parameters.items()
    }
    result = converted({"command": [*words, "${args}"], "parameters": entries}, script)
    assert result.tree["parameters"].get("training.batch_size") == expected
    assert (f"script.args.{next(iter(parameters))}" in result.tree["parameters"]) == (expected is None)
