"""Gives single values their types. Each stays text until its field is known, so a column 007 stays 007."""

import json
import math
import os
import re
from dataclasses import dataclass
from typing import Any

from orchestrator.config.dotted_keys import map_values
from orchestrator.config.uris import redact_text, redact_uri

BOOLEANS = {"true": True, "yes": True, "false": False, "no": False}
_YAML_NULLS = ("", "~", "null", "Null", "NULL")
_YAML_BOOLEANS = ("true", "True", "TRUE", "false", "False", "FALSE")
_INTEGER = re.compile(r"[-+]?[0-9]+(_[0-9]+)*")
_OTHER_BASE = re.compile(r"0x[0-9a-fA-F]+|0o[0-7]+")
_FLOAT = re.compile(r"[-+]?([0-9]+(_[0-9]+)*(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")
_NOT_FINITE = re.compile(r"[-+]?\.(inf|nan)", re.IGNORECASE)
_COMMA_NUMBER = re.compile(r"[-+]?[0-9]+,[0-9]+([eE][-+]?[0-9]+)?")
_THOUSANDS = re.compile(r"[1-9][0-9]{0,2}([.,][0-9]{3})+")
_SMALL_NUMBER = re.compile(r"-?([1-9](\.[0-9]{0,9}[1-9])?[eE]-[0-9]{1,2}|0\.0000[0-9]{0,9}[1-9])")
_MAX_SHOWN_LENGTH = 60
_MAX_INTEGER = 2**63 - 1


@dataclass(frozen=True)
class Scalar:
    text: str
    quoted: bool = False
    with_next: str | None = None  # "0,5" for the 0 of [0,5], which may be meant as one number

    @property
    def is_null(self) -> bool:
        return not self.quoted and self.text in _YAML_NULLS


def shown(node: Any) -> str:
    """Returns a value as a message names it."""
    if isinstance(node, Scalar):
        text = redact_text(redact_uri(node.text))
        text = text if len(text) <= _MAX_SHOWN_LENGTH else f"{text[:_MAX_SHOWN_LENGTH]}..."
        return text if _FLOAT.fullmatch(text) else repr(text)
    return "no value" if node is None else "a list" if isinstance(node, list) else "a mapping"


def as_node(value: Any) -> Any:
    """Returns plain data as the tree that a file would give for it."""
    return map_values(
        lambda each, _: (
            None
            if each is None
            else Scalar(each, True)
            if isinstance(each, str)
            else Scalar(json.dumps(each))
        ),
        value,
    )


def as_text(scalar: Scalar) -> str:
    if re.search(r"[\0\ud800-\udfff]", scalar.text):
        raise ValueError(f"got {shown(scalar)}, which holds a character that is not text")
    if not scalar.quoted and re.fullmatch("[\u2018\u201c\u201e].*[\u2019\u201c\u201d]", scalar.text):
        raise ValueError(f"got {shown(scalar)} in curly quotes, which YAML keeps as text. Use straight ones")
    return scalar.text


def as_boolean(scalar: Scalar) -> bool:
    if (word := scalar.text.strip().lower()) not in BOOLEANS:
        raise ValueError(f"got {shown(scalar)}, but it must be true or false (or yes or no)")
    return BOOLEANS[word]


def as_integer(scalar: Scalar) -> int:
    if _THOUSANDS.fullmatch(scalar.text):
        digits = re.sub(r"[.,]", "", scalar.text)
        raise ValueError(f"got {scalar.text}, but it must be a whole number in digits alone, as in {digits}")
    number = _number(scalar)
    if number is None or number != int(number):
        raise ValueError(f"got {shown(scalar)}, but it must be a whole number")
    if abs(number) > _MAX_INTEGER:
        raise ValueError(f"got {shown(scalar)}, which is too large")
    return int(number)


def as_float(scalar: Scalar) -> float:
    _refuse_decimal_comma(scalar.text)
    if (number := _number(scalar)) is None:
        raise ValueError(f"got {shown(scalar)}, but it must be a number")
    return float(number)


def as_yaml_value(scalar: Scalar) -> Any:
    """Returns the value by YAML 1.2's core schema, for keys that have no declared type."""
    if scalar.quoted:
        return as_text(scalar)
    if scalar.text in _YAML_BOOLEANS:
        return as_boolean(scalar)
    _refuse_decimal_comma(scalar.text, "Quote it if it is text")
    number = _number(scalar)
    return as_text(scalar) if number is None else number


def as_script_value(scalar: Scalar, takes_booleans: bool) -> Any:
    """Returns a value that a script gets as text. A number that would print otherwise, as 1.10, stays text.

    A small number such as 1e-5 is a rate however it is printed, so it is a number too.
    """
    text = as_text(scalar)
    if scalar.quoted:
        return text
    if text in _YAML_BOOLEANS and takes_booleans:
        return as_boolean(scalar)
    _refuse_decimal_comma(text, "Quote it if it is text")
    if _FLOAT.fullmatch(text) and math.isfinite(float(text)) and len(text) <= _MAX_SHOWN_LENGTH:
        number = int(text) if _INTEGER.fullmatch(text) else float(text)
        if (str(number) == text and abs(number) <= _MAX_INTEGER) or _SMALL_NUMBER.fullmatch(text):
            return number
    return os.path.expanduser(text) if text.startswith("~/") else text  # noqa: PTH111


def _number(scalar: Scalar) -> int | float | None:
    text = scalar.text.strip()
    if _OTHER_BASE.fullmatch(text) and int(text, 0) <= _MAX_INTEGER:
        return int(text, 0)
    if _NOT_FINITE.fullmatch(text) or (_FLOAT.fullmatch(text) and not math.isfinite(float(text))):
        raise ValueError(f"got {shown(scalar)}, but a number must be finite")
    if _INTEGER.fullmatch(text):
        return int(text)
    return float(text) if _FLOAT.fullmatch(text) else None


def _refuse_decimal_comma(text: str, otherwise: str = "Between two values, put a space after it") -> None:
    if _COMMA_NUMBER.fullmatch(text):
        grouped = f" or {text.replace(',', '')}" if _THOUSANDS.fullmatch(text) else ""
        fix = f"Write {text.replace(',', '.')}{grouped}. {otherwise}"
        raise ValueError(f"got {text!r}, but a number cannot hold a comma. {fix}")
