"""Calls the user's build function, and checks what it returns."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers import Trainer, TrainingArguments

from trials.batching.patching import replaced
from trials.errors import InputError
from trials.importing import import_object
from trials.spec import Settings

_CONTRACT = (
    "Return the Trainer's keyword arguments: dict(model=..., train_dataset=..., eval_dataset=...), "
    "with trainer_class=... for a subclass"
)


def find_build(task: str, folder: str) -> Any:
    build = _without_command_line(task, import_object, task, folder)
    if not callable(build):
        raise InputError(f"{task} is not a function")
    return build


def call_build(task: str, build: Any, settings: Settings) -> dict[str, Any]:
    returned = _without_command_line(task, build, settings)
    if not isinstance(returned, Mapping):
        raise InputError(f"{task} returned {type(returned).__name__}. {_CONTRACT}")
    given = dict(returned)
    missing = [key for key in ("train_dataset", "eval_dataset") if given.get(key) is None]
    if given.get("model") is None and given.get("model_init") is None:
        missing.insert(0, "model")
    if missing:
        raise InputError(f"{task} returned no {' and no '.join(missing)}. {_CONTRACT}")
    args, trainer_class = given.get("args"), given.get("trainer_class", Trainer)
    if not isinstance(args, TrainingArguments | None):
        raise InputError(f"{task} returned {type(args).__name__} as args, not TrainingArguments")
    if not (isinstance(trainer_class, type) and issubclass(trainer_class, Trainer)):
        raise InputError(f"{task} returned {trainer_class!r} as trainer_class, not a subclass of Trainer")
    return given


def is_users_file(path: Path, code_folder: str) -> bool:
    is_library = "site-packages" in path.parts or path.is_relative_to(Path(__file__).parents[2])
    return path.is_relative_to(code_folder) and not is_library


def _without_command_line(task: str, function: Any, *arguments: Any) -> Any:
    """Calls the function with an empty `sys.argv`, so that argparse does not read the worker's own."""
    try:
        with replaced(sys, "argv", [task.partition(":")[0]]):
            return function(*arguments)
    except SystemExit as error:
        raise InputError(
            f"{task} called sys.exit({error.code!r}), as argparse does when an argument is missing. A trial "
            "has no command line: take values from the settings, and put the rest under "
            'if __name__ == "__main__"'
        ) from error
