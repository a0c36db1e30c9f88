"""Prepares the `script` section for checking, and checks it against the keys that would overrule it."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from orchestrator.config.dotted_keys import find, flatten, is_within, put
from orchestrator.config.parsing.errors import ConfigErrors
from orchestrator.config.parsing.scalars import Scalar
from orchestrator.config.schema.plain_data import as_plain_data
from orchestrator.config.schema.script_names import trainer_name
from orchestrator.config.schema.search_space import Choice, Space, count
from orchestrator.config.schema.sections import SweepConfig
from orchestrator.config.schema.training_arguments import refusal
from orchestrator.config.uris import is_script_secret
from trials.script_values import FLAG, script_values

ARGS = "script.args"
# A trial's Trainer gets the sweep's value for each of these, whatever the script has given it.
OVERRIDDEN = (
    *("output_dir", "use_cpu", "auto_find_batch_size", "report_to", "disable_tqdm", "push_to_hub"),
    *("save_strategy", "save_steps", "save_only_model", "save_total_limit", "load_best_model_at_end"),
    *("resume_from_checkpoint", "restore_callback_states_from_checkpoint", "ignore_data_skip"),
    "logging_nan_inf_filter",
)
# A key under `training` overrules the argument of its own name, and these.
_ALSO_OVERRULED = {
    "batch_size": ("per_device_train_batch_size", "train_batch_size", "gradient_accumulation_steps"),
    "num_train_epochs": ("max_steps",),
    "warmup_steps": ("warmup_ratio",),
    "eval_strategy": ("evaluation_strategy",),
    "activation_checkpointing": ("gradient_checkpointing",),
    "gradient_checkpointing": ("activation_checkpointing",),
}
# Python reads these as it starts, which is before a trial's settings arrive.
_READ_AT_START = re.compile(r"PYTHON(PATH|HASHSEED|HOME|UTF8|OPTIMIZE)|LD_(LIBRARY_PATH|PRELOAD)")


def nest_dotted_names(tree: dict[str, Any], errors: ConfigErrors) -> None:
    """Turns `optim.lr: 1` into `optim: {lr: 1}`, so that a swept or overridden key finds it."""
    if not isinstance(written := find(tree, ARGS), dict):
        return
    nested: dict[str, Any] = {}
    for name, node in flatten(written).items():
        try:
            if find(nested, name) is not None:
                raise ValueError("this argument, or one under it, is set already")
            put(nested, name, node)
        except ValueError as error:
            errors.add(f"{ARGS}.{name}", f"{error}. Keep one, or give {ARGS} as a list")
    put(tree, ARGS, nested)


def keep_items_as_written(tree: dict[str, Any]) -> None:
    """Quotes the items of a command line, where `null` is a text like any other."""
    if isinstance(items := find(tree, ARGS), list):
        put(tree, ARGS, [replace(each, quoted=True) if isinstance(each, Scalar) else each for each in items])


def check_script(
    config: SweepConfig, parameters: Space, pinned: Mapping[str, Any], errors: ConfigErrors
) -> None:
    """Refuses what would not reach the script's Trainer. `pinned` has the keys that --set gave to a list."""
    _check_swept(parameters, errors)
    seeds = [key for key in parameters if trainer_name(key) == "seed"]
    if seeds and config.search.finalists:
        errors.add("search.finalists", f"they are rerun with other seeds, so {seeds[0]} cannot be swept too")
    if errors.found_in("script") or config.script is None:
        return
    for key in [f"script.env.{name}" for name in config.script.env] + list(parameters):
        if _READ_AT_START.fullmatch(key.removeprefix("script.env.")):
            errors.warn(
                _place(key, parameters),
                "Python reads this as it starts, so here only the script's own code sees it. "
                "Set it where the sweep and Ray's nodes start",
            )
    fixed = [name for name, value in as_plain_data(config.training).items() if value not in (None, {})]
    swept = [key.split(".")[1] for key in parameters if is_within(key, "training")]
    training = list(dict.fromkeys(fixed + swept))
    for name, place in _arguments(config.script.args, parameters, pinned).items():
        if overruling := [each for each in training if overrules(each, name)]:
            errors.add(place, f"training.{overruling[0]} would overrule the script's {name}. Keep one")
        elif overrules("num_train_epochs", name) and name != "max_steps" and "max_steps" in training:
            errors.warn(place, "this has no effect where training.max_steps sets a limit")


def overrules(setting: str, argument: str) -> bool:
    """Says whether the key of that name under `training` would take the place of a script's argument."""
    return argument.replace("-", "_") in (setting, *_ALSO_OVERRULED.get(setting, ()))


def argument_names(args: dict[str, Any] | list[str]) -> dict[str, str]:
    """Returns the place of each argument in `script.args`, by its name."""
    if isinstance(args, dict):
        return {name: f"{ARGS}.{name}" for name, value in flatten(args).items() if value is not None}
    names = (
        flag[1] if (flag := FLAG.fullmatch(each)) else script_values({"": [each]})[0][0] for each in args
    )
    return {name: f"{ARGS}[{index}]" for index, name in enumerate(names)}


def _place(key: str, parameters: Space) -> str:
    return f"parameters.{key}" if key in parameters else key


def _arguments(args: Any, parameters: Space, pinned: Mapping[str, Any]) -> dict[str, str]:
    """Returns the place of each argument that some trial's script gets, by its name."""
    places = argument_names(args)
    for key in [*parameters, *pinned]:
        if (pinned[key] is None) if key in pinned else parameters[key] == Choice([None]):
            places.pop(key.removeprefix(f"{ARGS}."), None)
        elif is_within(key, ARGS):
            places[key.removeprefix(f"{ARGS}.")] = _place(key, parameters)
    return places


def _check_swept(parameters: Space, errors: ConfigErrors) -> None:
    for key, space in parameters.items():
        place, field = f"parameters.{key}", key.removeprefix(f"{ARGS}.").replace("-", "_")
        if field in OVERRIDDEN and count(space) > 1:
            errors.add(place, f"every trial would be the same, as {refusal(field)}")
        elif is_within(key, "data.files"):
            errors.add(place, "these files are only frozen. Sweep the argument or variable that names them")
        elif is_within(key, "script") and isinstance(space, Choice) and len(space.values) > 1:
            values = script_values({"args": {key.split(".", 2)[2]: space.values}})
            if any(is_script_secret(*each) for each in values):
                errors.add(place, "this looks like a secret, and swept values are recorded. Set it in script")
