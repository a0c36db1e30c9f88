"""Turns the Python API's arguments into the text that the config's loader reads."""

import json
import math
import numbers
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Any

from orchestrator.api.errors import ConfigError
from orchestrator.api.pickling.tasks import task_name
from orchestrator.config.dotted_keys import MAX_DEPTH, join
from orchestrator.config.loader import PythonConfig
from orchestrator.config.parsing.env_vars import escape
from orchestrator.config.parsing.yaml_tree import MAX_NODES

Config = str | os.PathLike[str] | Mapping[str, Any]
DICT = "<dict>"  # It stands for a file in the working folder, as a traceback's <string> does.
MAX_NAME_LENGTH = 40


@dataclass(frozen=True)
class Arguments:
    source: PythonConfig
    overrides: list[str]  # as --set takes them
    function: Callable[..., Any] | None  # if the task is one


def read_arguments(config: Config, overrides: Mapping[str, Any] | None) -> Arguments:
    if not isinstance(config, str | os.PathLike | Mapping):
        raise ConfigError(f"config: got {type(config).__name__}, but it must be a path or a dict")
    overrides = {} if overrides is None else overrides
    if not isinstance(overrides, Mapping) or not all(isinstance(k, str) and "=" not in k for k in overrides):
        raise ConfigError('overrides: it must be a dict of dotted keys, such as {"search.max_trials": 8}')
    is_dict = isinstance(config, Mapping)
    path = Path(DICT) if isinstance(config, Mapping) else Path(config).expanduser()
    tree, changes = dict(config) if isinstance(config, Mapping) else {}, dict(overrides)
    task = (tree | changes).get("task")
    for given in (tree, changes):
        if callable(given.get("task")):
            given["task"] = task_name(given["task"])
    if is_dict and tree.get("name") is None:
        tree["name"] = _default_name((tree | changes).get("task"))
    text = json.dumps(escape(_Converter(f"{path}: ").plain(tree, "")), indent=0) if is_dict else None
    converter = _Converter(f"{path}: overrides: ")
    flags = [f"{key}={json.dumps(escape(converter.plain(value, key)))}" for key, value in changes.items()]
    return Arguments(PythonConfig(path, text), flags, task if callable(task) else None)


def _default_name(task: Any) -> str:
    """Names a dict's sweep after its task, which a resume cannot change."""
    name = Path(task).name.removesuffix(".py") if isinstance(task, str | os.PathLike) else ""
    return re.sub(r"[^\w-]", "-", name.rpartition(":")[2])[:MAX_NAME_LENGTH] or "sweep"


@dataclass
class _Converter:
    place: str
    count: int = 0

    def plain(self, value: Any, key: str, depth: int = 0) -> Any:
        """Returns the value in JSON's types."""
        self.count += 1
        if depth > MAX_DEPTH:
            raise self._error(key, f"the nesting is deeper than the limit of {MAX_DEPTH} levels")
        if self.count > MAX_NODES:
            raise self._error(key, f"the config is over the limit of {MAX_NODES:,} keys and values")
        if isinstance(value, Enum):
            return self.plain(value.value, key, depth + 1)
        if value is None or isinstance(value, bool | str):
            return value
        if isinstance(value, os.PathLike):
            return os.fsdecode(value)
        if isinstance(value, numbers.Integral):
            return int(value)
        if isinstance(value, numbers.Real):
            if not math.isfinite(value):
                raise self._error(key, f"got {value}, but a number must be finite")
            # numpy's float32 of 0.1 is 0.10000000149 as a float, and 0.1 as text.
            return float(str(value) if hasattr(value, "dtype") else value)
        if isinstance(value, Mapping):
            names = {self._name(name, key): item for name, item in value.items()}
            return {name: self.plain(item, join(key, name), depth + 1) for name, item in names.items()}
        if getattr(value, "ndim", None) == 0:  # an array or a tensor of one number
            return self.plain(value.item(), key, depth + 1)
        if getattr(value, "ndim", None) == 1 or (isinstance(value, Sequence) and type(value) is not bytes):
            return [self.plain(item, key, depth + 1) for item in value]
        raise self._error(key, f"got {type(value).__name__}, which a config cannot hold. {_advice(value)}")

    def _name(self, name: Any, key: str) -> str:
        if not isinstance(name, str | numbers.Integral):
            raise self._error(key or "config", f"the key {name!r} must be text")
        return str(name)

    def _error(self, key: str, problem: str) -> ConfigError:
        return ConfigError(f"{self.place}{key}: {problem}")


def _advice(value: Any) -> str:
    if callable(value):
        return "Only the task may be a function. Put this one in a module, and write 'module:name'"
    if isinstance(value, set | frozenset):
        return "Give a list, which has an order"
    return (
        "Give text, numbers, paths, lists and dicts. Save data to a file, or let the task's function use it"
    )
