"""Finds the settings that a script never read, and those of them that its code might read on another path."""

import ast
import dataclasses
import functools
import inspect
import sys
from collections.abc import Iterator
from difflib import get_close_matches
from fnmatch import fnmatchcase
from pathlib import Path
from types import ModuleType
from typing import Any

from trials.importing import is_installed
from trials.records import Unread
from trials.spec import TrialSpec
from trials.training.setup.access_tracking import TrackedSettings
from trials.training.setup.user_script import find_build, is_users_file

_USUAL_NAMES = {
    "lr": "learning_rate",
    "epochs": "num_train_epochs",
    "per_device_train_batch_size": "batch_size",
}


def unread_settings(settings: TrackedSettings, spec: TrialSpec, args: Any, is_resumed: bool) -> Unread:
    """Lists the unread keys outside `training`, whose keys the trial itself applies or refuses."""
    keys = [key for key in settings.unread(with_sections=True) if key.partition(".")[0] != "training"]
    patterns = set(_keys_in_code(spec)) if keys else set()
    named = [key for key in keys if any(_covers(pattern, key) for pattern in patterns)]
    if is_resumed or settings.has_copies:  # An earlier attempt or another process may have read these.
        keys, named = [key for key in keys if key not in named], []
    return Unread({key: _advice(key, settings, args) for key in keys}, named)


def _advice(key: str, settings: TrackedSettings, args: Any) -> str:
    name = _USUAL_NAMES.get(last := key.rpartition(".")[2], last)
    arguments = ["batch_size", *(each.name for each in dataclasses.fields(args))]
    asked = sorted(settings.missing | settings.read)
    near = [
        *(each for each in asked if each.rpartition(".")[2] in (name, last)),
        *get_close_matches(key, settings.missing, cutoff=0.8),
        *(f"training.{each}" for each in get_close_matches(name, arguments, cutoff=0.85)),
        *get_close_matches(key, asked, cutoff=0.8),
    ]
    return f"Did you mean {near[0]}?" if near else f'Read it as settings["{key}"], or remove it'


def _covers(pattern: str, key: str) -> bool:
    """Returns whether the pattern names the key, a section around it, or a key inside it."""
    return fnmatchcase(key, pattern) or fnmatchcase(key, f"{pattern}.*") or pattern.startswith(f"{key}.")


def _keys_in_code(spec: TrialSpec) -> Iterator[str]:
    """Yields the texts in the user's modules that could be keys. A computed part becomes `*`."""
    names = ("settings", *list(inspect.signature(find_build(spec.task, spec.code_folder)).parameters)[:1])
    files = list(_imported_files(spec))
    for file in files:  # It grows by the modules that only another trial's path imports.
        try:
            tree = ast.parse(file.read_bytes())
            yield from _keys_in(tree, names)
        except (OSError, SyntaxError, RecursionError):
            yield "*"
            continue
        for node in ast.walk(tree):
            if getattr(node, "id", getattr(node, "attr", "")) in ("import_module", "__import__"):
                yield "*"
            files += [each for each in _files_of(node, file, Path(spec.code_folder)) if each not in files]


def _imported_files(spec: TrialSpec) -> Iterator[Path]:
    package = spec.task.partition(":")[0].partition(".")[0]
    # In a forked process, merely looking at the libraries' thousands of modules would copy their pages.
    is_library = functools.cache(lambda top: top != package and is_installed(_file_of(top)))
    for name in list(sys.modules):
        top = name.partition(".")[0]
        if is_library(top) or not (file := _file_of(name)).endswith(".py"):
            continue
        if top == package or (
            file.startswith(spec.code_folder) and is_users_file(Path(file), spec.code_folder)
        ):
            yield Path(file)


def _file_of(name: str) -> str:
    module = sys.modules.get(name)
    file = vars(module).get("__file__") if isinstance(module, ModuleType) else None
    return file if isinstance(file, str) else ""


def _files_of(node: ast.AST, importer: Path, folder: Path) -> Iterator[Path]:
    """Yields the user's modules that an import statement names."""
    if not isinstance(node, ast.Import | ast.ImportFrom):
        return
    root = importer.parents[node.level - 1] if isinstance(node, ast.ImportFrom) and node.level else folder
    outer = getattr(node, "module", None) or ""
    for name in (outer, *(f"{outer}.{each.name}" for each in node.names)):
        stem = root.joinpath(*name.split("."))
        for file in (Path(f"{stem}.py"), stem / "__init__.py"):
            if name and file.is_file() and is_users_file(file, str(folder)):
                yield file


def _keys_in(node: ast.AST, settings_names: tuple[str, ...]) -> Iterator[str]:
    parts: list[str] = []
    while lookup := _lookup(node):  # settings["a"].get("b") names a.b, and not b.
        node, key, others = lookup
        parts.insert(0, _pattern(key))
        for each in others if isinstance(key, ast.Constant) else [key, *others]:
            yield from _keys_in(each, settings_names)
    is_settings = getattr(node, "id", getattr(node, "attr", "")).endswith(settings_names)
    if parts and (is_settings or not parts[0].startswith("*")):
        yield ".".join(parts)
    if isinstance(node, ast.Constant) and isinstance(node.value, str) and not set(node.value) & set("*?["):
        yield node.value
    # The keys of a dict are mostly the names of some other function's arguments.
    for child in node.values if isinstance(node, ast.Dict) else ast.iter_child_nodes(node):
        yield from _keys_in(child, settings_names)


def _lookup(node: ast.AST) -> tuple[ast.expr, ast.expr, list[ast.expr]] | None:
    """Returns the mapping, the key and the default of `a[b]` or `a.get(b, c)`."""
    match node:
        case ast.Subscript(value=mapping, slice=key):
            return mapping, key, []
        case ast.Call(func=ast.Attribute(value=mapping, attr="get"), args=[key, *others]):
            return mapping, key, others
    return None


def _pattern(key: ast.expr) -> str:
    if isinstance(key, ast.JoinedStr):
        return "".join(map(_pattern, key.values))
    return str(key.value) if isinstance(key, ast.Constant) else "*"
