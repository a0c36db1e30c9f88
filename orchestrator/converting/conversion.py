"""Puts the config together, with the notes on what differs as its opening comments."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from orchestrator.config.parsing.env_vars import escape
from orchestrator.config.schema.search_space import Choice, Range
from orchestrator.converting import search
from orchestrator.converting.command import read_command
from orchestrator.converting.distributions import read_parameters
from orchestrator.converting.program import Program, locate
from orchestrator.converting.script_arguments import in_effect, script_arguments
from orchestrator.converting.sweep_file import SweepFile, values_of
from orchestrator.converting.trainer_arguments import move_to_training
from orchestrator.converting.yaml_text import yaml_lines

_CONVERTED = "program command method metric metrics parameters run_cap early_terminate name project"
_LEFT_OUT = {
    "entity": "runs are recorded in MLflow. See mlflow.tracking_uri",
    "controller": "the sweep is its own controller",
    "scheduler": "for an Optuna sampler, name it in search.method",
    "job": "task names the script, and ray.address the cluster",
    "image_uri": "trials run in the environment of their node",
    "apiVersion": "it describes W&B's file",
    "kind": "it describes W&B's file",
}
_HEADER = "Converted from a W&B sweep. Save it in the folder where the agent ran: paths start there."
_MAX_NAME_BYTES = 100


@dataclass(frozen=True)
class Conversion:
    text: str
    notes: list[str]  # what is left out, approximated or changed, each with its place in the sweep file


def convert(path: Path) -> Conversion:
    """Raises InputError if the file cannot be read, or is no W&B sweep file."""
    file = SweepFile(path)
    file.note_others(file.tree, "", [*_CONVERTED.split(), "description", *_LEFT_OUT])
    for key in file.tree.keys() & _LEFT_OUT.keys():
        file.note(key, f"left out: {_LEFT_OUT[key]}")
    config = _config(file)
    comments = [*file.text("description").splitlines(), _HEADER]
    comments += ["", "What is left out, approximated or changed:", *file.notes] if file.notes else []
    printable = ("".join(each if each.isprintable() else " " for each in line) for line in comments)
    lines = [*(f"# {line}".rstrip() for line in printable), "", *yaml_lines(config)]
    return Conversion("\n".join(lines), file.notes)


def _config(file: SweepFile) -> dict[str, Any]:
    method, command = search.method(file), read_command(file)
    program = Program(locate(command.program, file.path))
    arguments = in_effect(command, read_parameters(file, method == "grid"), file)
    training = move_to_training(arguments, command, program, file)
    if not program.is_read:
        assumed = ", so it is taken to hand Trainer's arguments to Trainer" if training.taken else ""
        file.note("program", f"{command.program} could not be read{assumed}. Convert again where it lies")
    left = [argument for argument in arguments if argument.place not in training.taken]
    args, swept = script_arguments(command, left, program, file)
    fixed = {name: values[0] for name, each in training.spaces.items() if len(values := values_of(each)) == 1}
    parameters = {f"training.{name}": each for name, each in training.spaces.items() if name not in fixed}
    parameters |= {f"script.args.{name}": each for name, each in swept.items()}
    plan = search.search(method, parameters, file)
    project = escape(file.text("project"))
    config = {
        "name": _name(file),
        "task": command.program,
        "script": {key: value for key, value in (("args", args), ("env", command.env)) if value},
        "training": fixed,
        "parameters": {key: _written(each, plan["method"] == "grid") for key, each in parameters.items()},
        "metric": search.metric(file),
        "search": plan,
        "scheduler": search.scheduler(training.spaces, file),
        "resources": training.is_on_cpu and {"gpus": 0},
        "mlflow": project and {"experiment": project},
    }
    return {key: value for key, value in config.items() if value or key == "parameters"}


def _written(space: Choice | Range, is_grid: bool) -> Any:
    if isinstance(space, Choice):
        return space.values
    space = replace(space, step=space.step or 1) if is_grid else space
    entry = {"min": space.min, "max": space.max}
    return entry | ({"log": True} if space.log else {}) | ({"step": space.step} if space.step else {})


def _name(file: SweepFile) -> str:
    """Returns the sweep's name as a folder may have it."""
    written = file.text("name")
    name = re.sub(r'[\x00-\x1f/\\:*?"<>|]+', "-", written)
    name = name.encode()[:_MAX_NAME_BYTES].decode(errors="ignore").strip(". ")
    if name != written:
        file.note("name", f"it names a folder here, and so becomes {name!r}")
    return escape(name)
