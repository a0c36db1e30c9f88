"""Decimal commas inside brackets, where YAML would silently read one number as two."""

import re
from dataclasses import replace
from typing import Any

from orchestrator.config.parsing.scalars import Scalar

_WHOLE_PART = re.compile(r"[-+]?[0-9]+")
_FRACTION = re.compile(r"[0-9]+([eE][-+]?[0-9]+)?")
_UNLIKE_AN_INTEGER = re.compile(r"0[0-9]+|.*[eE].*")


def joined(first: Any, second: Any) -> Scalar | None:
    """The two as one number, if they are digits with only a comma between them."""
    if not (isinstance(first, Scalar) and isinstance(second, Scalar)) or first.quoted or second.quoted:
        return None
    touching = first.line == second.line and first.column + len(first.text) + 1 == second.column
    if touching and _WHOLE_PART.fullmatch(first.text) and _FRACTION.fullmatch(second.text):
        return replace(first, text=f"{first.text},{second.text}")
    return None


def rejoin_numbers(items: list[Any]) -> list[Any]:
    """A list in which likely decimal commas are back inside their numbers, for the fields to refuse.

    `[0,01]` and `[0,5, 1,5]` hold such numbers, `[0,5]` may, and `[2,3]` and `[16,32,64]` do not.
    """
    numbers = [joined(first, second) for first, second in zip(items, [*items[1:], None], strict=False)]
    all_in_pairs = len(items) > 2 and all(numbers[::2]) and not any(numbers[1::2])
    result = []
    index = 0
    while index < len(items):
        item, number = items[index], numbers[index]
        if number and (all_in_pairs or _UNLIKE_AN_INTEGER.fullmatch(items[index + 1].text)):
            item = number
            index += 1
        elif (
            number and not (numbers[index - 1] or numbers[index + 1]) and (item.text == "0" or len(items) > 2)
        ):
            item = replace(item, with_next=number.text)
        result.append(item)
        index += 1
    return result
