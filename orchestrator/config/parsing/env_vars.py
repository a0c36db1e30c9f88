"""Fills in the environment variables in values: `${VAR}` and `${VAR:-default}`."""

import os
import re
from dataclasses import replace
from typing import Any

from orchestrator.config.dotted_keys import find, map_values
from orchestrator.config.parsing.errors import ConfigErrors
from orchestrator.config.parsing.scalars import Scalar

_REFERENCE = re.compile(r"\$\$\{|\$\{(?:(?P<name>[A-Za-z_][A-Za-z0-9_]*+)(?::-(?P<default>[^{}]*))?\})?")
_SYNTAX = "write a variable as ${NAME} or ${NAME:-default}, with no braces inside, or $${ for a plain ${"


def substitute(tree: Any, outer: str, errors: ConfigErrors) -> Any:
    """Returns the tree with its variables filled in, and None for each null."""

    def value_of(reference: re.Match[str], key: str) -> str:
        name, default = reference["name"], reference["default"]
        if reference[0] == "${":
            errors.add(key, _SYNTAX)
        elif name and name not in os.environ and default is None:
            fix = f"Set it, or give a default: ${{{name}:-VALUE}}"
            errors.add(key, f"the environment variable {name} is not set. {fix}")
        return (os.environ.get(name) or default or "") if name else "${"

    def fill(scalar: Scalar, key: str) -> Scalar | None:
        filled = replace(scalar, text=_REFERENCE.sub(lambda found: value_of(found, key), scalar.text))
        if errors.found_in(key):
            errors.mute(key)
            return scalar
        return None if filled.is_null else filled

    return map_values(fill, tree, outer)


def text_at(tree: Any, key: str, errors: ConfigErrors) -> str:
    """Returns the text of a key's single value, or an empty one. It records no error."""
    node = find(tree, key)
    filled = substitute(node, key, errors.scratch()) if isinstance(node, Scalar) else None
    return filled.text if filled else ""


def literal_parts(text: str) -> list[str]:
    """Returns the parts of the text around its variables."""
    return _REFERENCE.split(text)[:: _REFERENCE.groups + 1]


def escape(tree: Any) -> Any:
    """Returns plain data in which nothing reads as a variable."""
    return map_values(lambda value, _: value.replace("${", "$${") if isinstance(value, str) else value, tree)
