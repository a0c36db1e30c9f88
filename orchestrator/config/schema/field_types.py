"""Defines the field types whose values obey a rule. Each rule's error gives the fix."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import AfterValidator

from orchestrator.config.paths import absolute_path, hub_name_or_path, path_or_glob, script_path
from orchestrator.config.schema.registries import SAMPLERS, SCHEDULERS
from orchestrator.config.uris import tracking_uri
from trials.data.encoding import checked_encoding
from trials.data.readers.header import checked_delimiter
from trials.errors import suggestion
from trials.tasks import TASK_NAMES, is_custom_trainer, is_script
from trials.units import parse_bytes

_MAX_NAME_BYTES = 100


def is_import_path(text: str) -> bool:
    """Says whether the text has the form `package.module:name`."""
    module, _, name = text.partition(":")
    return name.isidentifier() and all(re.fullmatch(r"[\w-]+", part) for part in module.split("."))


def _function(text: str) -> str:
    if not is_import_path(text) or text.partition(":")[0].endswith(".py"):
        raise ValueError(f"got {text!r}, but it must be module:function, as in train:build for train.py")
    return text


def _task(text: str, folder: Path) -> str:
    if is_script(text):
        return script_path(text, folder)
    if re.search(r"\.py\s", text):
        raise ValueError("give the script's path alone here, and its arguments under script.args")
    if is_custom_trainer(text):
        return _function(text)
    if text not in TASK_NAMES:
        raise ValueError(
            f"no task named {text!r}. {suggestion(text, TASK_NAMES)} "
            "For a custom Trainer, write module:function, or the path of a script that ends in .py"
        )
    return text


def _sampler(text: str) -> str:
    if text not in SAMPLERS and not is_import_path(text):
        raise ValueError(
            f"{text!r} is not a choice. {suggestion(text, SAMPLERS)} "
            "For an Optuna sampler, write module:Class, as in optuna.samplers:QMCSampler"
        )
    return text


def _folder_name(text: str) -> str:
    too_long = len(text.encode(errors="replace")) > _MAX_NAME_BYTES
    if too_long or re.search(r'[\x00-\x1f/\\:*?"<>|]|^[. ]|[. ]$', text):
        raise ValueError(
            f"{text!r} cannot be part of a folder's name. Set a name of at most {_MAX_NAME_BYTES} bytes, "
            'with none of / \\ : * ? " < > |, and no dot or space at either end'
        )
    return text


def registered_name(text: str) -> str:
    if not re.fullmatch(r"\w([\w. -]{0,98}\w)?", text):
        raise ValueError(
            f"{text!r} cannot name a registered model. Use at most 100 letters, digits and underscores, "
            "with dots, spaces or hyphens between them"
        )
    return text


def _alias(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_-]{1,100}", text) or re.fullmatch(r"(?i)latest|v\d+", text):
        raise ValueError(
            f"MLflow refuses the alias {text!r}. Use letters, digits, - and _, but not latest or one like v1"
        )
    return text


def _output_folder(path: Path, folder: Path) -> Path:
    path = absolute_path(str(path), folder)
    existing = next(outer for outer in (path, *path.parents) if outer.exists())
    if not existing.is_dir():
        raise ValueError(f"{existing} is a file, but it must be a folder")
    return path


def _memory_amount(text: str) -> str:
    if re.search(r"\d,\d", text):
        raise ValueError(f"got {text!r}, but a number cannot hold a comma. Write it like 1.5GB or 1500MB")
    try:
        parse_bytes(text)
    except OverflowError:
        raise ValueError("the amount is too large") from None
    return text


def _gpu_share(gpus: float) -> float:
    if gpus > 1:
        raise ValueError(f"got {gpus:g}, but a worker uses at most one GPU. For more, set resources.workers")
    return gpus


def _storage(text: str, folder: Path) -> str:
    scheme, is_uri, _ = text.partition("://")
    if is_uri and scheme != "s3":
        raise ValueError(
            f"{scheme}:// is not supported. Give a folder that every node mounts, or s3://bucket/path"
        )
    return text if is_uri else str(_output_folder(Path(text), folder))


def _from_folder(rule: Callable[[Any, Path], Any]) -> AfterValidator:
    return AfterValidator(lambda value, info: rule(value, info.context))


Alias = Annotated[str, AfterValidator(_alias)]
DataPath = Annotated[str, _from_folder(path_or_glob)]
DataPaths = DataPath | list[DataPath]
Delimiter = Annotated[str, AfterValidator(checked_delimiter)]
Encoding = Annotated[str, AfterValidator(checked_encoding)]
FolderName = Annotated[str, AfterValidator(_folder_name)]
Function = Annotated[str, AfterValidator(_function)]
GpuShare = Annotated[float, AfterValidator(_gpu_share)]
HubNameOrPath = Annotated[str, _from_folder(hub_name_or_path)]
MemoryAmount = Annotated[str, AfterValidator(_memory_amount)]
OutputFolder = Annotated[Path, _from_folder(_output_folder)]
RegisteredName = Annotated[str, AfterValidator(registered_name)]
SamplerName = Annotated[str, AfterValidator(_sampler)]
SchedulerName: TypeAlias = Literal[tuple(SCHEDULERS)]  # type: ignore[valid-type]
Storage = Annotated[str, _from_folder(_storage)]
TaskName = Annotated[str, _from_folder(_task)]
TrackingUri = Annotated[str, _from_folder(tracking_uri)]
