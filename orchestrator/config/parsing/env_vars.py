"""Environment variables in values: `${VAR}` and `${VAR:-default}`."""

import os
import re
from dataclasses import replace
from typing import Any

from orchestrator.config.dotted_keys import join
from orchestrator.config.parsing.errors import ConfigErrors
from orchestrator.config.parsing.scalars import Scalar

_NAME = r"[A-Za-z_][A-Za-z0-9_]*+"
_REFERENCE = re.compile(rf"\$\$\{{|\$\{{(?:(?P<name>{_NAME})(?::-(?P<default>[^{{}}]*))?\}})?")
_UNQUOTED_REFERENCE = re.compile(rf"\$\{{{_NAME}[^{{}}\n\"']*\}}")
# Unicode sets these code points aside for a program's internal use.
_SYNTAX = "{}[],:#"
_STAND_INS = "".join(chr(0xFDD0 + index) for index in range(len(_SYNTAX)))
_HIDE, _REVEAL = str.maketrans(_SYNTAX, _STAND_INS), str.maketrans(_STAND_INS, _SYNTAX)


def hide_references(text: str) -> str:
    """Hides the punctuation of references from YAML, so that `{train: ${DIR}/a.csv}` needs no quotes."""
    return _UNQUOTED_REFERENCE.sub(lambda reference: reference[0].translate(_HIDE), text)


def reveal_references(text: str) -> str:
    return text.translate(_REVEAL)


def substitute(node: Any, key: str, problems: ConfigErrors) -> Any:
    """The tree with its variables filled in, and None for each null."""
    if isinstance(node, dict):
        return {name: substitute(item, join(key, name), problems) for name, item in node.items()}
    if isinstance(node, list):
        return [substitute(item, f"{key}[{index}]", problems) for index, item in enumerate(node)]
    scalar: Scalar = node
    for reference in _REFERENCE.finditer(scalar.text):
        if fault := _fault(reference):
            problems.add(key, fault)
    if problems.found_in(key):
        problems.mute(key)
        return scalar
    scalar = replace(scalar, text=_REFERENCE.sub(_value, scalar.text))
    return None if scalar.is_null else scalar


def escape(node: Any) -> Any:
    """Plain data in which nothing reads as a reference."""
    if isinstance(node, dict):
        return {name: escape(item) for name, item in node.items()}
    if isinstance(node, list):
        return [escape(item) for item in node]
    return node.replace("${", "$${") if isinstance(node, str) else node


def _fault(reference: re.Match[str]) -> str | None:
    name = reference["name"]
    if reference[0] == "${":
        return "write a variable as ${NAME} or ${NAME:-default}, with no braces inside, or $${ for a plain ${"
    if name and name not in os.environ and reference["default"] is None:
        return f"the environment variable {name} is not set. Set it, or give a default: ${{{name}:-VALUE}}"
    return None


def _value(reference: re.Match[str]) -> str:
    if not reference["name"]:
        return "${"
    return os.environ.get(reference["name"]) or reference["default"] or ""
