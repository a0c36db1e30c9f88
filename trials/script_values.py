"""Finds the values that a config gives a script, each with its name, however they are written."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

FLAG = re.compile(r"--?([A-Za-z_][\w.-]*)")
# Hydra marks an override that adds or removes a key with + or ~.
_ASSIGNMENT = re.compile(r"([-+~]{0,2}([A-Za-z_][\w.-]*)=)(.*)", re.DOTALL)

Change = Callable[[str, Any], Any]


def map_script_values(change: Change, script: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a copy of the `script` section with `change(name, value)` in place of each single value.

    An item of a command line has the name before its `=`, or that of the flag before it, or an empty one.
    """
    return {
        section: list(in_command_line(change, each)) if isinstance(each, list) else _within(change, "", each)
        for section, each in script.items()
    }


def script_values(script: Mapping[str, Any]) -> list[tuple[str, Any]]:
    found: list[tuple[str, Any]] = []

    def note(name: str, value: Any) -> Any:
        found.append((name, value))
        return value

    map_script_values(note, script)
    return found


def _within(change: Change, name: str, value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _within(change, f"{name}.{key}" if name else key, item) for key, item in value.items()}
    return [_within(change, name, item) for item in value] if isinstance(value, list) else change(name, value)


def in_command_line(change: Change, items: list[str]) -> Iterator[str]:
    name = ""
    for item in items:
        if flag := FLAG.fullmatch(item):
            yield item
        elif assignment := _ASSIGNMENT.fullmatch(item):
            # A flag's value may hold an equals sign too.
            whole = change(name, item) if name and not item.startswith("-") else item
            yield whole if whole != item else assignment[1] + change(assignment[2], assignment[3])
        else:
            yield change(name, item)
        name = flag[1] if flag else ""
