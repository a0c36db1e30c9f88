"""Reads the training script, and never runs it, to learn what it does with each argument."""

import ast
import os
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_MAX_BYTES = 500_000
_MAX_FILES = 20
_DATACLASS_PARSERS = {"HfArgumentParser", "TrlParser"}
_ARGUMENT_CLASSES = ("Arguments", "Config")
_UNKNOWN = None


def locate(name: str, sweep_file: Path) -> Path | None:
    """Finds a file of the command beside the sweep file, or in the current folder, where an agent ran."""
    paths = (folder / name for folder in (sweep_file.parent, Path()))
    return next((path for path in paths if _is_readable(path)), None)


def _is_readable(path: Path) -> bool:
    return os.access(path, os.R_OK) and path.is_file() and path.stat().st_size <= _MAX_BYTES


class Program:
    """Holds what the script and the modules beside it say. One that cannot be read says nothing."""

    def __init__(self, path: Path | None) -> None:
        self._defaults: dict[str, Any] = {}  # of the options that it declares itself
        self._required: set[str] = set()
        self._assigned: set[str] = set()  # as in `args.learning_rate *= 2`
        self._uses: Counter[str] = Counter()
        self._passed: dict[str, list[ast.expr]] = defaultdict(list)  # to TrainingArguments, by keyword
        self._unpacks = self.uses_wandb = False
        modules = list(_modules(path)) if path else []
        self.is_read = bool(modules)
        for module in modules:
            for node in ast.walk(module):
                self._visit(node)

    @property
    def parses_trainers_names(self) -> bool:
        return any(self._uses[parser] for parser in _DATACLASS_PARSERS)

    def declares(self, name: str) -> bool:
        return name.replace("-", "_") in self._defaults

    def takes(self, name: str) -> bool:
        """Says whether the script has an argument of this name that is not simply Trainer's."""
        return self.declares(name) or (not self.parses_trainers_names and self._uses[name] > 0)

    def claim(self, name: str) -> str | None:
        """Says why the script itself must get the argument, or None if it would only hand it to Trainer."""
        if name in self._required:
            return "the script requires it"
        if name in self._assigned:
            return "the script assigns it, and a value under training would stay as it is"
        handed_on = sum(_name_of(value) == name for value in self._passed[name])
        if self.takes(name) and not 0 < handed_on == self._uses[name]:
            return "the script does more with it than hand it to Trainer"
        return None

    def own_value(self, name: str, default: int) -> int | None:
        """Returns the whole number that the script gives Trainer for a field, or None if it is not known."""
        if name in self._assigned:
            return _UNKNOWN
        match self._passed[name]:
            case []:
                return _UNKNOWN if self._unpacks or self.takes(name) else default
            case [value]:
                found = _constant(value)
                found = self._defaults.get(_name_of(value)) if found is _UNKNOWN else found
                return found if type(found) is int else _UNKNOWN
        return _UNKNOWN

    def _visit(self, node: ast.AST) -> None:
        if isinstance(node, ast.Call):
            self._visit_call(node)
        elif isinstance(node, ast.ClassDef):
            if not any(_name_of(base).endswith(("TrainingArguments", "Config")) for base in node.bases):
                self._visit_fields(node)
            else:  # A subclass of TrainingArguments may give a field another default.
                for each in node.body:
                    if isinstance(each, ast.AnnAssign) and each.value:
                        self._passed[_name_of(each.target)].append(each.value)
        elif isinstance(node, ast.FunctionDef) and node.name == "main":  # Fire and Typer parse its arguments.
            names = [each.arg for each in node.args.args]
            self._required.update(names[: len(names) - len(node.args.defaults)])
        elif isinstance(node, ast.Import | ast.ImportFrom):
            self.uses_wandb |= any(name.partition(".")[0] == "wandb" for name in _imported(node))
        elif isinstance(node, ast.Name | ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Load):
            self._uses[_name_of(node)] += 1
        elif isinstance(node, ast.Attribute) and _name_of(node.value) != "self":
            self._assigned.add(node.attr)

    def _visit_call(self, call: ast.Call) -> None:
        function, keywords = _name_of(call.func), {each.arg: each.value for each in call.keywords}
        if function == "get":
            self._uses[_name_of(call)] += 1
        elif function in ("add_argument", "option"):
            for flag in map(_constant, call.args):
                if isinstance(flag, str) and flag.startswith("--"):
                    is_required = _constant(keywords.get("required")) is True
                    self._declare(flag[2:].replace("-", "_"), keywords.get("default"), is_required)
        elif function.endswith(_ARGUMENT_CLASSES):
            self._unpacks |= None in keywords
            for name, value in keywords.items():
                self._passed[name or ""].append(value)

    def _visit_fields(self, dataclass: ast.ClassDef) -> None:
        for node in dataclass.body:
            if isinstance(node, ast.AnnAssign):
                default = node.value
                if isinstance(default, ast.Call) and _name_of(default.func) == "field":
                    given = (each.value for each in default.keywords if str(each.arg).startswith("default"))
                    default = next(given, None)
                self._declare(_name_of(node.target), default, is_required=default is None)

    def _declare(self, name: str, default: ast.expr | None, is_required: bool) -> None:
        self._defaults[name] = _constant(default)
        if is_required:
            self._required.add(name)


def _name_of(node: ast.expr) -> str:
    """Returns x for `x`, `args.x`, `config["x"]`, `config.get("x")` and `float(args.x)`."""
    match node:
        case (
            ast.Name(id=name) | ast.Attribute(attr=name) | ast.Subscript(slice=ast.Constant(value=str(name)))
        ):
            return name
        case ast.Call(func=ast.Attribute(attr="get"), args=[ast.Constant(value=str(name)), *_]):
            return name
        case ast.Call(func=ast.Name(id="int" | "float"), args=[inner]):
            return _name_of(inner)
    return ""


def _constant(node: ast.expr | None) -> Any:
    match node:
        case ast.Constant(value=value):
            return value
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int(value))):
            return -value
    return _UNKNOWN


def _imported(node: ast.Import | ast.ImportFrom) -> list[str]:
    names = [alias.name for alias in node.names]
    if isinstance(node, ast.Import) or not node.module:
        return names
    return [node.module, *(f"{node.module}.{name}" for name in names)]


def _modules(script: Path) -> Iterator[ast.Module]:
    """Yields the script, and then the modules that it imports from its own folder."""
    paths = [script]
    for path in paths:
        try:
            with warnings.catch_warnings(action="ignore"):
                module = ast.parse(path.read_bytes())
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            continue
        yield module
        imports = (node for node in ast.walk(module) if isinstance(node, ast.Import | ast.ImportFrom))
        for name in (name for node in imports for name in _imported(node)):
            other = script.parent / f"{name.replace('.', '/')}.py"
            if len(paths) < _MAX_FILES and other not in paths and _is_readable(other):
                paths.append(other)
