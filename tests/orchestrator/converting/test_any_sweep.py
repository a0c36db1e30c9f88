"""Any sweep file gives a config that loads, in which each key is carried over or has a note."""

import random
import re

import pytest

from orchestrator.config.dotted_keys import flatten
from orchestrator.converting.batch_size import FACTORS
from orchestrator.converting.sweep_file import as_number
from orchestrator.converting.training_fields import FIELDS, OVERRULED, RENAMED

USUAL = ["learning_rate", "num_train_epochs", "max_steps", "warmup_steps", "bf16", "fp16", *FACTORS, *RENAMED]
OTHERS = ["x", "x.y", "x.y.z", "output_dir", "train_batch_size", "api_key", "no", "007", "a b", "é", "${x}"]
NUMBERS = [0, 1, 2, 3, 8, 64, 1000, -1, -9.2, 0.0, 1e-5, 0.1, 0.3, 0.5, 1.0, 2.5, 1e30]
TEXTS = [
    "epoch",
    "steps",
    "no",
    "cosine",
    "sgd",
    "1e-5",
    "007",
    "",
    "${x}",
    "a: #b\n",
    "~/a",
    "-x",
    "1,5",
    "\0",
]
VALUES = [*NUMBERS, *TEXTS, True, False, None, [1, 2], [], [[1]], {"a": 1}, {"a b": [None]}, {}]
SHAPES = ["uniform", "log_uniform", "log_uniform_values", "normal", "log_normal", "beta"]
DISTRIBUTIONS = [*SHAPES, *(f"q_{shape}" for shape in SHAPES), "int_uniform", "inv_log_uniform", "other"]
STARTS = [
    ["${env}", "${interpreter}", "${program}"],
    ["${env}", "A=1", "RANK=0", "python", "-u", "train.py"],
    ["torchrun", "--nproc_per_node=2", "${program}"],
    ["accelerate", "launch", "-m", "pkg.fit"],
    ["bash", "run.sh"],
    [],
]
MACROS = [
    "args",
    "args",
    "args_no_hyphens",
    "args_no_boolean_flags",
    "args_json",
    "args_append_hydra",
    "other",
]
SCRIPTS = [None, "", "import wandb", "HfArgumentParser()", "p.add_argument('--max_steps', required=True)"]
# Where each key of the file lands, if it is carried over.
CARRIED = {
    "name": "name",
    "project": "mlflow.experiment",
    "run_cap": "search.max_trials",
    "method": "search.method",
    "metric.goal": "metric.goal",
    "metric.target": "metric.target",
    "early_terminate.eta": "scheduler.reduction_factor",
}


def any_name(rng):
    name = rng.choice(rng.choice([USUAL, USUAL, OTHERS, OTHERS, [*FIELDS], OVERRULED.split()]))
    return name.replace("_", "-") if rng.random() < 0.05 else name


def any_parameter(rng):
    low, high = sorted(rng.sample(NUMBERS, 2))
    name = rng.choice(DISTRIBUTIONS)
    keys = {"mu": low, "sigma": high} if "normal" in name else {"min": low, "max": high}
    keys = {"a": low, "b": high} if "beta" in name else keys
    step = {"q": rng.choice([1, 8, 0.1, 1e-5])} if name.startswith("q_") else {}
    forms = [
        {"value": rng.choice(VALUES)},
        {"value": rng.choice([1, 2, True])},
        {
            "values": rng.choices(
                rng.choice([VALUES, NUMBERS, [1, 2, 4, 8], [True, False]]), k=rng.randint(1, 3)
            )
        },
        {"values": [1, 2], "probabilities": [0.2, 0.8]},
        {"min": low, "max": high},
        {"min": 1, "max": rng.choice([2, 5, 500])},
        {"distribution": name, **keys, **step},
        {"distribution": name, **keys, **step},
        {"parameters": {"y": {"value": 1}, "w": {"values": [1, 2]}}},
        rng.choice(VALUES),
    ]
    return rng.choice(forms)


def any_sweep(rng):
    sweep = {"parameters": {any_name(rng): any_parameter(rng) for _ in range(rng.randint(0, 8))}}
    flags = [[f"--{any_name(rng)}", *rng.sample([*NUMBERS, *TEXTS], rng.choice([0, 1, 1]))] for _ in range(4)]
    flags += [[rng.choice(["file.json", "-seed", f"{any_name(rng)}=2"])]]
    groups = [*rng.sample(flags, rng.randint(0, 3)), [f"${{{rng.choice(MACROS)}}}"]]
    rng.shuffle(groups)
    optional = {
        "command": [*rng.choice(STARTS), *(word for group in groups for word in group)],
        "method": rng.choice(["random", "bayes", "custom"]),
        "metric": {
            "name": rng.choice(["eval/f1", *TEXTS]),
            "goal": rng.choice(["maximize", "up"]),
            "target": 1,
        },
        "early_terminate": {
            "type": "hyperband",
            rng.choice(["min_iter", "s"]): 2,
            "eta": rng.choice(NUMBERS),
        },
        "run_cap": rng.choice(VALUES),
        **{key: rng.choice(TEXTS) for key in ("name", "project", "entity", "other")},
    }
    return sweep | {key: value for key, value in optional.items() if rng.random() < 0.6}


def is_carried(name, result):
    field = name.replace("-", "_")
    field = "batch_size" if field in FACTORS else RENAMED.get(field, [field])[0]
    keys = [*flatten({**result.tree, "parameters": None}), *result.tree["parameters"]]
    words = result.args if isinstance(result.args, list) else []
    return (
        any(f"{key}.".startswith((f"training.{field}.", f"script.args.{name}.")) for key in keys)
        or any(word.lstrip("-+").partition("=")[0] == name.replace("${", "$${") for word in words)
        or (field in ("use_cpu", "no_cuda") and "resources.gpus" in keys)
    )


@pytest.mark.parametrize("seed", range(70))
def test_any_sweep_converts_and_nothing_is_lost_in_silence(converted, seed):
    rng = random.Random(seed)
    sweep = any_sweep(rng)
    result = converted(sweep, rng.choice(SCRIPTS))
    noted = set(re.findall(r"^wandb.yaml:\d+: (.*?): ", result.notes, re.MULTILINE))
    for name in sweep["parameters"]:
        assert is_carried(name, result) or re.search(
            rf"parameters.{re.escape(name)}\S*: .*(left out|a null passes no argument)", result.notes
        )
    for word in sweep.get("command", []):
        if str(word).startswith("--") and "nproc" not in word:
            assert is_carried(word[2:], result) or re.search(
                f"{word[2:].replace('-', '.')} .*left out", result.notes
            )
    written = flatten(result.tree)
    for key, value in flatten({key: each for key, each in sweep.items() if key != "parameters"}).items():
        if key not in ("command", "metric.name") and (key in CARRIED or "." not in key):
            value = value.replace("${", "$${") if isinstance(value, str) else value
            is_same = key in CARRIED and str(written.get(CARRIED[key])) in (
                str(value),
                repr(as_number(value)),
            )
            assert is_same or noted & {key, key.partition(".")[0]}, key
