"""Reads a W&B sweep file, and collects the notes on what a config cannot say in the same way."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orchestrator.config.dotted_keys import join, map_values
from orchestrator.config.parsing.env_vars import escape
from orchestrator.config.parsing.errors import SourceMap, UnreadableError
from orchestrator.config.parsing.scalars import Scalar, as_yaml_value
from orchestrator.config.parsing.yaml_tree import parse, read_text
from orchestrator.config.schema.search_space import Choice, Range
from trials.errors import InputError, suggestion

# W&B reads YAML 1.1, and a config is YAML 1.2.
_BOOLEAN = re.compile(r"(?P<true>yes|Yes|YES|on|On|ON)|no|No|NO|off|Off|OFF")
_OCTAL = re.compile(r"0[0-7]{1,20}")


@dataclass
class Argument:
    """Holds what the script was given under one name. A fixed value is a choice of one."""

    name: str
    place: str  # its dotted key in the sweep file
    space: Choice | Range
    words: list[str] | None = None  # as they stand in `command`, if it is no parameter

    @property
    def identifier(self) -> str:
        """Returns the name as argparse stores it."""
        return self.name.replace("-", "_")

    @property
    def values(self) -> list[Any]:
        """Returns the listed values, or a range's bounds."""
        return values_of(self.space)

    @property
    def is_fixed(self) -> bool:
        return len(self.values) == 1


def values_of(space: Choice | Range) -> list[Any]:
    return space.values if isinstance(space, Choice) else [space.min, space.max]


def is_number(value: Any) -> bool:
    return type(value) in (int, float)


def as_number(value: Any) -> Any:
    """Returns the number that a text spells, or else the value as it is."""
    try:
        number = as_yaml_value(Scalar(value)) if isinstance(value, str) else value
    except ValueError:
        return value
    return number if is_number(number) else value


class SweepFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._notes: dict[str, int] = {}  # text -> its line
        warnings: list[str] = []
        try:
            self.tree, lines = parse(read_text(path, warnings))
        except UnreadableError as error:
            raise InputError(f"{path}:{error.line}: {error}" if error.line else f"{path}: {error}") from None
        if isinstance(self.tree, dict) and "task" in self.tree and "method" not in self.tree:
            raise InputError(f"{path}: this is a config already. Check it with `validate`")
        if not isinstance(self.tree, dict) or not isinstance(self.tree.get("parameters"), dict):
            raise InputError(f"{path}: this is no W&B sweep file, which is a mapping with `parameters` in it")
        self._source_map = SourceMap(str(path), lines)
        self._notes |= dict.fromkeys(warnings, 0)

    @property
    def notes(self) -> list[str]:
        return sorted(self._notes, key=self._notes.__getitem__)

    def note(self, place: str, message: str) -> None:
        self._notes[self._source_map.describe(place, message)] = self._source_map.line(place)

    def note_others(self, mapping: dict[str, Any], place: str, known: Collection[str]) -> None:
        for name in mapping:
            if name not in known:
                self.note(join(place, name), f"left out: it means nothing here. {suggestion(name, known)}")

    def section(self, node: Any, place: str) -> dict[str, Any]:
        """Returns a mapping's values. Anything else is noted, and gives none."""
        if isinstance(node, dict):
            return self.values(node, place)
        if node is not None:
            self.note(place, "left out: it must be a mapping")
        return {}

    def text(self, key: str) -> str:
        """Returns a top-level key's text, or the empty one if it has none."""
        node = self.tree.get(key)
        if isinstance(node, Scalar) and not node.is_null and node.text.strip():
            return self.plain(node, key)
        if node is not None:
            self.note(key, "left out: it must be text")
        return ""

    def plain(self, scalar: Scalar, place: str) -> str:
        if "\0" in scalar.text:
            self.note(place, "a NUL character is left out of the text")
        return scalar.text.replace("\0", "")

    def values(self, node: Any, place: str) -> Any:
        """Returns a node's values with W&B's types, and with no text that reads as a variable."""
        return escape(map_values(self._value, node, place))

    def _value(self, scalar: Scalar, place: str) -> Any:
        if scalar.quoted or scalar.is_null:
            return None if scalar.is_null else self.plain(scalar, place)
        if boolean := _BOOLEAN.fullmatch(scalar.text):
            return bool(boolean["true"])
        if _OCTAL.fullmatch(scalar.text):
            return int(scalar.text, 8)
        try:
            value = as_yaml_value(scalar)
        except ValueError as error:
            self.note(place, f"kept as text: {error}")
            return scalar.text
        # W&B's server passes 3e6 on as 3000000, which a script may then parse as an int.
        is_count = isinstance(value, float) and "e" in scalar.text.lower() and value.is_integer()
        return int(value) if is_count and abs(value) < 2**53 else value
