"""Builds the config's JSON Schema, for editors. It accepts every valid config; loading checks more."""

from itertools import product
from pathlib import Path
from typing import Any, Literal

from orchestrator.config.schema.catalog import ROOT, Catalog, Setting
from orchestrator.config.schema.plain_data import as_plain_data
from orchestrator.config.schema.registries import SAMPLERS
from orchestrator.config.schema.sections import SHORT_FORMS, is_short_form
from orchestrator.config.schema.training_arguments import optimizer_names
from trials.tasks import TASK_NAMES

_CATALOG = Catalog(None)
_VARIABLE = {"type": "string", "pattern": r"\$\{"}
_QUOTED_NUMBER = {"type": "string", "pattern": r"^\s*[-+]?\.?[0-9][0-9a-fA-FoxX_.+-]*\s*$"}
_BOOLEAN_PATTERN = r"^\s*([Yy][Ee][Ss]|[Nn][Oo]|[Tt][Rr][Uu][Ee]|[Ff][Aa][Ll][Ss][Ee])\s*$"
_BOOLEANS = [{"type": "boolean"}, {"type": "string", "pattern": _BOOLEAN_PATTERN}]
# A text field keeps 2024 or true as text, but an editor sees a number or a boolean.
_TEXT = {"type": ["string", "number", "boolean"]}
_BOUNDS = {"gt": "exclusiveMinimum", "ge": "minimum", "lt": "exclusiveMaximum", "le": "maximum"}
_SCRIPT = r"\.py$|\$\{"
_SPACE = {"$ref": "#/$defs/space"}


def json_schema() -> dict[str, Any]:
    properties = _keys(ROOT)["properties"]
    built_in = {section: properties[section] for section in ("model", "data")}
    # A script's TrainingArguments may be a subclass, with fields of its own.
    closed = {"training": {"propertyNames": {"enum": list(properties["training"]["properties"])}}}
    del properties["training"]["additionalProperties"]
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "Sweep config",
        "type": "object",
        "required": ["task", "parameters"],
        "additionalProperties": False,
        "properties": properties
        | {section: {"description": schema["description"]} for section, schema in built_in.items()}
        | {"parameters": _parameters()},
        # A custom Trainer's model and data are free-form, and a variable may name one.
        "if": {"required": ["task"], "properties": {"task": {"pattern": r":|\$\{|\.py$"}}},
        "else": {"properties": built_in},
        "dependentSchemas": {"script": {"properties": {"task": {"pattern": _SCRIPT}}}},
        "allOf": [{"if": {"properties": {"task": {"pattern": _SCRIPT}}}, "else": {"properties": closed}}],
        "$defs": {"space": _space()},
    }


def _describe(setting: Setting) -> dict[str, Any]:
    field = setting.field
    schema: dict[str, Any] = {"description": field.description} if field.description else {}
    if field.default is not None and not field.is_required() and not field.default_factory:
        schema["default"] = as_plain_data(field.default)
    if Any in setting.kinds:
        return schema
    takes_null = field.default in (None, "") or field.default_factory
    if setting.section or setting.arguments_of(dict):
        single = _TEXT["type"] if setting.key in SHORT_FORMS else ["string"] if takes_null else []
        single = (
            [*single, "array"] if is_short_form(setting.key, []) or setting.arguments_of(list) else single
        )
        schema |= {"type": ["object", *single, *(["null"] if takes_null else [])], **_keys(setting)}
        texts = [_VARIABLE["pattern"], *(f"^{word}$" for word in setting.arguments_of(Literal))]
        return schema if setting.key in SHORT_FORMS else schema | {"pattern": "|".join(texts)}
    return schema | {"anyOf": [*_forms(setting), _VARIABLE, *([{"type": "null"}] if takes_null else [])]}


def _keys(setting: Setting) -> dict[str, Any]:
    if (fields := _CATALOG.fields(setting)) is None:
        return {}
    properties = {name: _describe(_CATALOG.child(setting, name)) for name in fields}
    return {"properties": properties, "additionalProperties": False}


def _forms(setting: Setting) -> list[dict[str, Any]]:
    kinds = setting.kinds
    forms: list[dict[str, Any]] = []
    names = {"task": TASK_NAMES, "search.method": SAMPLERS, "training.optim": optimizer_names()}
    if setting.key in names:  # Each also takes an import path.
        patterns = {"task": r":|\.py$", "training.optim": "[.:]"}
        path = {"type": "string", "pattern": patterns.get(setting.key, ":")}
        return [{"enum": list(names[setting.key])}, path]
    if choices := setting.arguments_of(Literal):
        forms.append({"enum": list(choices)})
    if bool in kinds:
        forms += _BOOLEANS
    if int in kinds or float in kinds:
        rules = product(setting.field.metadata, _BOUNDS)
        bounds = {_BOUNDS[name]: getattr(rule, name) for rule, name in rules if hasattr(rule, name)}
        forms += [{"type": "integer" if int in kinds else "number", **bounds}, _QUOTED_NUMBER]
    if setting.key == "notify":  # An entry may be empty.
        return [{"type": "string"}, {"type": "array", "items": {"type": ["string", "null"]}}]
    if str in kinds or Path in kinds:
        forms.append(_TEXT)
    if setting.arguments_of(list):
        item = {"type": "object"} if setting.item.arguments_of(dict) else _TEXT
        forms.append({"type": "array", "items": _keys(setting.item) if setting.item.section else item})
    return forms


def _parameters() -> dict[str, Any]:
    return {
        "description": _CATALOG.find("parameters").field.description,
        "type": ["object", "string", "null"],
        "pattern": rf"^auto$|{_VARIABLE['pattern']}",
        "properties": {
            setting.key: {"description": setting.field.description or setting.key, **_SPACE}
            for setting in _CATALOG.sweepable
        },
        "additionalProperties": _SPACE,
    }


def _space() -> dict[str, Any]:
    values = {"description": "The values to try.", "type": "array", "minItems": 1}
    number = {"anyOf": [{"type": "number"}, _QUOTED_NUMBER, _VARIABLE]}
    bounds = {
        "min": {"description": "The lowest value.", **number},
        "max": {"description": "The highest value.", **number},
        "step": {"description": "Take only every such value from min on.", **number},
        "log": {"description": "Sample on a logarithmic scale.", "anyOf": [*_BOOLEANS, _VARIABLE]},
    }
    when = {"when": {"description": "Sweep it only where earlier keys have these values.", "type": "object"}}
    guess = {"description": "The value that you expect to be best. The search begins near it."}
    link = {
        "from": {"description": "The key whose value this one follows.", "type": "string"},
        "times": {"description": "The factor on that value. By default 1.", **number},
    }
    mapping = {"type": "object", "additionalProperties": False}
    return {
        "anyOf": [
            values,
            {**mapping, "properties": {"values": values, "guess": guess, **when}, "required": ["values"]},
            {**mapping, "properties": bounds | when | {"guess": guess}, "required": ["min", "max"]},
            {**mapping, "properties": link, "required": ["from"]},
        ]
    }
