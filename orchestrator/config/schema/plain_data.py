"""Turns a checked config back into the plain data that is stored and compared."""

from pathlib import Path
from typing import Any

from orchestrator.config.schema.links import Link
from orchestrator.config.schema.search_space import Choice, Range
from orchestrator.config.schema.sections import DataFiles, Section


def as_plain_data(value: Any) -> Any:
    """Converts a checked value to JSON's types."""
    if isinstance(value, DataFiles):
        return {split: as_plain_data(paths) for split, paths in value if paths}
    if isinstance(value, Section | dict):
        return {name: as_plain_data(item) for name, item in dict(value).items()}
    if isinstance(value, list):
        return [as_plain_data(item) for item in value]
    if isinstance(value, Choice):
        listed = {"values": as_plain_data(value.values)} | ({"when": value.when} if value.when else {})
        return listed | ({"guess": as_plain_data(value.guess[0])} if value.guess else {})
    if isinstance(value, Range):
        optional = {name: item for name in ("step", "when") if (item := getattr(value, name))}
        optional |= {} if value.guess is None else {"guess": value.guess}
        return {"min": value.min, "max": value.max, "log": value.log, **optional}
    if isinstance(value, Link):
        return {"from": value.source, "times": value.times}
    return str(value) if isinstance(value, Path) else value
