"""Reads from a model's folder what its task is, and how to read rows for it. It needs no torch."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from trials.data.cells import as_list, as_text
from trials.data.conversations.layouts import column_roles, has_turns
from trials.errors import InputError, suggestion
from trials.spec import ADAPTER, Role
from trials.tasks import TASK_NAMES, find_task
from trials.tasks.heads.base import Head

SCORE_FILE = "score.json"
MODEL_SUFFIXES = (".json", ".safetensors", ".bin", ".txt", ".model", ".spm", ".jinja", ".codes", ".tiktoken")


@dataclass(frozen=True)
class InferenceOptions:
    """Says how to use a model. What is left unset comes from its folder. A journal stores the fields."""

    task: str = ""
    max_length: int | None = None
    prefix: str | None = None
    max_new_tokens: int | None = None
    num_beams: int | None = None
    columns: dict[str, str] = field(default_factory=dict)  # Each role maps to its column in training.

    @property
    def head(self) -> type[Head]:
        return find_task(self.task).head

    @property
    def generation(self) -> dict[str, int]:
        return {name: value for name in ("max_new_tokens", "num_beams") if (value := getattr(self, name))}


def inference_options(folder: Path, given: InferenceOptions) -> InferenceOptions:
    """Checks the given options, and completes them from the model's folder."""
    if (folder / ADAPTER).is_dir() and not (folder / "config.json").exists():
        raise InputError(
            f"{folder}: it holds only an adapter, which is merged when its sweep ends. "
            "Let the sweep finish, or run it again with --resume"
        )
    if is_from_a_custom_trainer(folder) and not _is_stock_model(folder, given.task):
        raise InputError(
            f"{folder}: a custom Trainer saved this model, and only its script knows how to prepare rows for "
            "it. Load the folder with the model's own library, or load its weights into the script's model"
        )
    if not (folder / "config.json").exists():
        raise InputError(
            f"{folder}: this is not a model's folder, as it has no config.json. "
            "A sweep's summary gives its winner's folder as best.model_dir"
        )
    config, saved = _read_json(folder / "config.json"), _read_json(folder / SCORE_FILE)
    task = given.task or saved.get("task") or _task_of(config, folder)
    if task not in TASK_NAMES:
        raise InputError(f"--task: there is no task {task!r}. {suggestion(task, TASK_NAMES)}")
    head, data = find_task(task).head, saved.get("data", {})
    for name in () if head.generates else given.generation:
        raise InputError(f"--{name.replace('_', '-')}: a {task} model generates no text. Remove it")
    if given.prefix and head.roles[0].kind != "text":
        raise InputError(f"--prefix: a {task} model reads {head.roles[0].kind}, and takes none. Remove it")
    # Even the name of an answer's column says which layout a model was trained on.
    roles = column_roles(find_task(task).roles if has_turns(head.roles) else head.roles)
    return replace(
        given,
        task=task,
        max_length=given.max_length or data.get("max_length"),
        prefix=(data.get("prefix") or config.get("prefix") or "") if given.prefix is None else given.prefix,
        columns={role: name for role, name in (data.get("columns") or {}).items() if role in roles and name},
    )


def data_to_save(task: str, data: dict[str, Any]) -> dict[str, Any]:
    """Returns those of a trial's `data` settings that its model needs to read rows as it did in training."""
    keys = ["data.max_length", *(option.key for option in find_task(task).options)]
    keys += [] if data.get("header") is False else ["data.columns"]  # Positions mean nothing in another file.
    return {name: value for name, value in data.items() if f"data.{name}" in keys}


def data_settings(folder: Path, options: InferenceOptions) -> dict[str, Any]:
    """Returns the `data` settings with which a model reads rows: the task's defaults, then what it saved."""
    defaults = {option.key: option.default for option in find_task(options.task).options}
    data = {key.removeprefix("data."): value for key, value in defaults.items() if key.startswith("data.")}
    data |= _read_json(folder / SCORE_FILE).get("data", {})
    return data | {"max_length": options.max_length, "prefix": options.prefix}


def as_input(role: Role, cell: Any) -> str | list[str]:
    return list(map(as_text, as_list(cell))) if role.kind == "words" else as_text(cell)


def trained_with_kernels(folder: Path) -> bool:
    return _read_json(folder / SCORE_FILE).get("kernels") is True


def is_from_a_sweep(folder: Path) -> bool:
    return "task" in _read_json(folder / SCORE_FILE)


def is_from_a_custom_trainer(folder: Path) -> bool:
    return "score" in _read_json(folder / SCORE_FILE) and not is_from_a_sweep(folder)


def loading_options(folder: Path) -> dict[str, bool]:
    """Returns the options of `from_pretrained` with which a model runs as it did in training.

    A trial saves code only if its config trusted it. Downloads from the Hub hold no code, so none of it runs.
    """
    has_trusted_code = is_from_a_sweep(folder) and any(folder.glob("*.py"))
    return {"use_kernels": trained_with_kernels(folder), "trust_remote_code": has_trusted_code}


def model_files(folder: Path) -> list[Path]:
    suffixes = (*MODEL_SUFFIXES, ".py")
    return sorted(path for path in folder.glob("*") if path.suffix in suffixes and path.is_file())


def fingerprint(files: Iterable[Path]) -> str:
    """Hashes the names and the contents of files."""
    digest = hashlib.sha256()
    for path in sorted(files):
        with path.open("rb") as file:
            digest.update(path.name.encode() + hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def _is_stock_model(folder: Path, task: str) -> bool:
    """Says whether the folder has a transformers model that a built-in task can run."""
    config = _read_json(folder / "config.json")
    return bool(config and (task or _recognised_task(config)))


def _task_of(config: dict[str, Any], folder: Path) -> str:
    if task := _recognised_task(config):
        return task
    names = ", ".join(TASK_NAMES)
    raise InputError(
        f"{folder}: a {_architecture(config)} serves no built-in task. Set --task to one of {names}"
    )


def _recognised_task(config: dict[str, Any]) -> str | None:
    return next(
        (name for name in TASK_NAMES if find_task(name).recognises(_architecture(config), config)), None
    )


def _architecture(config: dict[str, Any]) -> str:
    return (config.get("architectures") or ["Model"])[0]


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: it cannot be read ({error}). Copy the model's folder again") from error
    if not isinstance(content, dict):
        raise InputError(f"{path}: it holds no JSON object. Copy the model's folder again")
    return content
