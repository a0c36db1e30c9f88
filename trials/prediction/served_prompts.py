"""Finds the prompts in a request to a served model that reads conversations."""

from collections.abc import Mapping
from typing import Any

import pandas

from trials.data.conversations.layouts import EXTRAS, PromptFinder
from trials.data.conversations.nested import plain
from trials.data.errors import CellError
from trials.errors import InputError, SettingError


class _Finder(PromptFinder):
    def how_to_map(self) -> str:
        return 'Send {"messages": [{"role": "user", "content": "..."}]}.'


def prompt_rows(given: Any, trained: Mapping[str, str]) -> list[dict[str, Any]]:
    """Returns a row by role for each conversation. `trained` has the columns' names in training."""
    finder = _Finder(trained)
    try:
        given = plain(given.to_dict("records") if isinstance(given, pandas.DataFrame) else given)
        if isinstance(given, dict):
            return _from_columns(_by_role(given, finder))
        examples = given if isinstance(given, list) and not _is_conversation(given) else [given]
        return [_by_role(example, finder) for example in examples]
    except CellError as error:
        raise InputError(f"the input {error}") from None
    except SettingError as error:
        raise InputError(error.problem) from None


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and (
        value.keys() >= {"role", "content"} or value.keys() >= {"from", "value"}
    )


def _is_conversation(items: list[Any]) -> bool:
    return any(map(_is_message, items))


def _by_role(example: Any, finder: PromptFinder) -> dict[str, Any]:
    if isinstance(example, str):  # It stays a text even if it looks like messages.
        return {"messages": [{"role": "user", "content": example}]}
    if not isinstance(example, dict) or _is_message(example):
        return {"messages": example}
    if finder.count_missing(list(example)):
        # A data frame that was made of bare lists or texts has only numbers for names.
        values = list(example.values())
        if all(name.isdigit() for name in example) and (len(values) == 1 or _is_conversation(values)):
            return _by_role(values[0] if len(values) == 1 else values, finder)
    return {role: example[name] for role, name in finder.find(list(example), "the input").items()}


def _from_columns(cells: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns the rows of a mapping, which is one row unless it has a list of prompts."""
    first = next(iter(cells.values()))
    if not isinstance(first, list) or any(isinstance(item, dict) for item in first):
        return [cells]
    columns = {}
    for role, cell in cells.items():
        is_column = isinstance(cell, list) and not any(isinstance(item, dict) for item in cell)
        is_shared = role in (extra.name for extra in EXTRAS) and not (is_column and cell)
        if not is_shared and not (is_column and len(cell) == len(first)):
            raise InputError(f"the input has {len(first)} prompts, but not as many of {role!r}")
        columns[role] = [cell] * len(first) if is_shared else cell
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
