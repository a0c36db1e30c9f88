"""Turns written values into typed ones, key by key, so that one bad value hides no other."""

from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

from pydantic import TypeAdapter, ValidationError
from pydantic.fields import FieldInfo

from orchestrator.config.dotted_keys import is_within, join
from orchestrator.config.parsing import scalars
from orchestrator.config.parsing.errors import ConfigErrors
from orchestrator.config.parsing.scalars import Scalar, shown
from orchestrator.config.schema.catalog import Catalog, Setting
from orchestrator.config.schema.sections import SHORT_FORMS, Section, is_short_form
from trials.errors import SettingError, suggestion

_BOUND_WORDS = {"gt": "above", "ge": "at least", "lt": "under", "le": "at most"}
_KIND_WORDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text", Path: "a path"}


@dataclass(frozen=True)
class Checker:
    catalog: Catalog
    folder: Path
    errors: ConfigErrors

    def check(self, setting: Setting, node: Any, place: str) -> Any:
        """Returns the typed value of the node written at `place`, or records an error there."""
        try:
            return self._value(setting, node, place)
        except ValueError as error:
            self.errors.add(place, str(error))
        except SettingError as error:
            self.errors.add(place, error.problem)
        except OSError as error:
            self.errors.add(place, f"cannot use the path {shown(node)}: {error.strerror}")
        return None

    def typed(self, setting: Setting, node: Any) -> Any:
        """Returns the typed value of a node that is written nowhere, or raises ValueError."""
        errors = self.errors.scratch()
        value = replace(self, errors=errors).check(setting, node, setting.key)
        if errors.first:
            raise ValueError(errors.first)
        return value

    def check_keys(self, setting: Setting, node: dict[str, Any], place: str) -> dict[str, Any]:
        values = {}
        for name, item in node.items():
            try:
                child = self.catalog.child(setting, name)
            except ValueError as error:
                self.errors.add(join(place, name), str(error))
            else:
                values[name] = self.check(child, item, join(place, name))
        return values

    def check_required(self, section: type[Section], node: dict[str, Any], place: str) -> None:
        for name, field in section.model_fields.items():
            if field.is_required() and name not in node:
                self.errors.add(join(place, name), f"this key is required. {field.description}")

    def _value(self, setting: Setting, node: Any, place: str) -> Any:
        if node is None and not setting.field.is_required():
            default = setting.field.get_default(call_default_factory=True)
            if default in (None, "") or setting.field.default_factory:
                return default
        if self.catalog.script and is_within(setting.key, "script"):
            _check_script_shape(setting, node)
            if isinstance(node, Scalar) and setting.key == "script.args[]":
                return scalars.as_text(node)
        if is_short_form(setting.key, node):
            node = {SHORT_FORMS[setting.key]: node}
        free_form = Any in setting.kinds
        if isinstance(node, Scalar) and node.with_next and (free_form or float in setting.kinds):
            fix = f"Write {node.with_next.replace(',', '.')} for one, or put a space after the comma"
            self.errors.warn(place, f"{node.with_next} is read as two values. {fix}")
        if isinstance(node, dict) and setting.section:
            self.check_required(setting.section, node, place)
            return setting.section.model_construct(**self.check_keys(setting, node, place))
        if isinstance(node, dict) and (free_form or setting.arguments_of(dict)):
            return self.check_keys(setting, node, place)
        if isinstance(node, list) and (free_form or setting.arguments_of(list)):
            if not node and setting.key.startswith("data.files."):
                raise ValueError("the list is empty. Give at least one file")
            item = setting.item
            return [self.check(item, value, f"{place}[{index}]") for index, value in enumerate(node)]
        if (
            isinstance(node, Scalar)
            and free_form
            and self.catalog.script
            and is_within(setting.key, "script")
        ):
            return scalars.as_script_value(node, takes_booleans=is_within(setting.key, "script.args"))
        if isinstance(node, Scalar) and free_form:
            return scalars.as_yaml_value(node)
        if isinstance(node, Scalar) and node.text in setting.arguments_of(Literal):
            return node.text  # A number's bounds do not apply to it.
        if isinstance(node, Scalar):
            return self._validate(setting, _typed(setting, node), node)
        raise ValueError(_mismatch(setting, node))

    def _validate(self, setting: Setting, value: Any, node: Scalar) -> Any:
        try:
            return _adapter(setting.field).validate_python(value, context=self.folder)
        except ValidationError as error:
            details = error.errors()[0]
        context = details.get("ctx", {})
        for bound, words in _BOUND_WORDS.items():
            if bound in context:
                raise ValueError(f"got {shown(node)}, but it must be {words} {int(context[bound])}")
        raise ValueError(context.get("error", details["msg"]))


def _check_script_shape(setting: Setting, node: Any) -> None:
    key = setting.key
    if key == "script.args" and isinstance(node, Scalar):
        raise ValueError(
            "got one text, but it must be a mapping, as in {lr: 0.1}, or a list, as in [--lr, 0.1]"
        )
    if isinstance(node, dict | list) and key.startswith("script.env."):
        raise ValueError(f"got {shown(node)}, but a variable has one value. To sweep it, use parameters")
    if isinstance(node, dict | list) and key.endswith("[]"):
        raise ValueError(
            f"got {shown(node)} in a list, but each item must be one value. Quote it if it is text"
        )


def _typed(setting: Setting, node: Scalar) -> Any:
    kinds = setting.kinds
    if choices := setting.arguments_of(Literal):
        if float not in kinds:
            raise ValueError(f"{shown(node)} is not a choice. {suggestion(node.text, choices)}")
        if node.text[:1].isalpha():
            raise ValueError(_mismatch(setting, node))
    if bool in kinds and (str not in kinds or node.text.lower() in scalars.BOOLEANS):
        return scalars.as_boolean(node)
    if int in kinds:
        return scalars.as_integer(node)
    if float in kinds:
        return scalars.as_float(node)
    if str in kinds or Path in kinds:
        if not node.text and setting.field.default != "":
            raise ValueError("the text is empty. Give a value, or remove the key")
        return scalars.as_text(node)
    raise ValueError(_mismatch(setting, node))


def _mismatch(setting: Setting, node: Any) -> str:
    expected = [words for kind, words in _KIND_WORDS.items() if kind in setting.kinds]
    if choices := setting.arguments_of(Literal):
        expected.append(f"one of {', '.join(map(repr, choices))}" if choices[1:] else repr(choices[0]))
    if setting.arguments_of(list):
        expected.append("a list")
    if setting.section or setting.arguments_of(dict):
        expected.append("a mapping of keys to values")
    message = f"got {shown(node)}, but it must be {' or '.join(expected)}"
    is_space = isinstance(node, list) or (isinstance(node, dict) and {"values", "min"} & set(node))
    if is_space and setting.key.startswith(("model.", "data.", "training.")):
        return f"{message}. To sweep it, put {setting.key} under parameters"
    return message


@lru_cache(maxsize=512)
def _adapter(field: FieldInfo) -> TypeAdapter[Any]:
    return TypeAdapter(field.rebuild_annotation())
