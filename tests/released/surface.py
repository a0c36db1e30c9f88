"""Describes the public surface as plain data. `python -m tests.released.surface` prints it, for a release."""

import dataclasses
import importlib
import inspect
import json

import typer

from orchestrator.cli.app import app
from orchestrator.cli.common import Status
from orchestrator.config.json_schema import json_schema

PACKAGES = ("orchestrator", "trials.batching", "trials.inference")
CLASSES = ("trials.batching.team.Team", "trials.inference.predicting.serving.Served")
RESULTS = ("orchestrator.Sweep", "orchestrator.Best", "orchestrator.Trial")  # Users only read these.


def surface():
    """Flat, so that a later release keeps the promise if it has every entry."""
    statuses = {f"exit status {status.name}": status.value for status in Status}
    return dict(_commands()) | statuses | dict(_config_keys(json_schema(), "")) | dict(_python_names())


def _commands():
    for name, command in typer.main.get_command(app).commands.items():
        arguments = [each for each in command.params if each.param_type_name == "argument"]
        yield f"command {name}", [each.metavar for each in arguments if each.required]
        yield f"command {name} needs", [each.opts[0] for each in command.params if _is_needed_flag(each)]
        for option in command.params:
            for flag in option.opts if option not in arguments else ():
                shape = {"is_flag": option.is_flag, "repeats": option.multiple, "default": option.default}
                yield f"command {name} {flag}", shape


def _is_needed_flag(option):
    return option.param_type_name == "option" and option.required


def _config_keys(schema, outer):
    # The keys of `model` and `data` stand under `else`, since a custom Trainer's are free-form.
    properties = schema.get("properties", {}) | schema.get("else", {}).get("properties", {})
    for name, inner in properties.items():
        key = f"{outer}{name}"
        yield f"key {key}", inner.get("default")
        yield from _config_keys(inner, f"{key}.")
        for form in inner.get("anyOf", ()):
            yield from ((f"key {key} takes {choice}", True) for choice in form.get("enum", ()))
            yield from _config_keys(form.get("items", {}), f"{key}[].")
    for form in schema.get("$defs", {}).get("space", {}).get("anyOf", ()):
        yield from _config_keys(form, "parameters.*.")


def _python_names():
    exported = [f"{each}.{name}" for each in PACKAGES for name in importlib.import_module(each).__all__]
    for path in (*exported, *CLASSES):
        module, _, name = path.rpartition(".")
        found = getattr(importlib.import_module(module), name)
        if path not in RESULTS:
            yield f"call {path}", parameters(found.__init__ if inspect.isclass(found) else found)
        if inspect.isclass(found):
            yield from _members(path, found)


def _members(path, cls):
    ours = [each for each in cls.__mro__ if each.__module__.startswith(("orchestrator.", "trials."))]
    yield from ((f"class {path} is a {base.__name__}", True) for base in cls.__mro__ if base not in ours)
    if dataclasses.is_dataclass(cls):
        names = (field.name for field in dataclasses.fields(cls))
        yield from ((f"attribute {path}.{name}", True) for name in names if not name.startswith("_"))
    for name in sorted({name for each in ours for name in vars(each) if not name.startswith("_")}):
        member = inspect.getattr_static(cls, name)
        if inspect.isfunction(member):
            yield f"call {path}.{name}", parameters(member)
        else:
            yield f"attribute {path}.{name}", True


def parameters(function):
    return [
        f"{each.kind.description} {each.name}" + ("" if each.default is each.empty else f"={each.default!r}")
        for each in inspect.signature(function).parameters.values()
    ]


if __name__ == "__main__":
    entries = (f" {json.dumps(name)}: {json.dumps(value)}" for name, value in surface().items())
    print("{\n" + ",\n".join(entries) + "\n}")
