"""Applies `--set KEY=VALUE` to the written config, before anything is checked."""

import re
from collections.abc import Sequence
from typing import Any

from orchestrator.config.dotted_keys import find, is_within, put
from orchestrator.config.parsing.errors import ConfigErrors, UnreadableError
from orchestrator.config.parsing.scalars import Scalar
from orchestrator.config.parsing.yaml_events import MAX_DEPTH
from orchestrator.config.parsing.yaml_tree import parse
from orchestrator.config.schema.sections import SHORT_FORMS
from orchestrator.config.validation.parameters import SPACE_KEYS, is_own_key
from trials.errors import suggestion


def apply_overrides(tree: dict[str, Any], overrides: Sequence[str], problems: ConfigErrors) -> dict[str, Any]:
    """Changes the tree. Returns the pinned keys of the user's own naming, which have no place in it."""
    own_values: dict[str, Any] = {}
    for override in overrides:
        key, equals, text = override.partition("=")
        key = key.strip() or equals or repr(key)
        try:
            if not equals or not re.fullmatch(r"[^.\s]+(\.[^.\s]+)*", key) or key.count(".") >= MAX_DEPTH:
                raise ValueError("write KEY=VALUE, such as training.learning_rate=1e-4")
            # Anything else is one value, so that text such as `,` or `summarize: ` needs no YAML quotes.
            value = parse(text) if text.lstrip().startswith(("[", "{", '"', "'")) else Scalar(text)
            if key.startswith("parameters."):
                _set_parameter(tree, key.removeprefix("parameters."), value, problems)
                own_values = {
                    own: node
                    for own, node in own_values.items()
                    if not is_within(key, f"parameters.{own}") and not is_within(f"parameters.{own}", key)
                }
            else:
                problems.origins.mark_overridden(key)
                pinned = _pin(tree, key, value, problems)
                if is_own_key(key) and (key in pinned or key in own_values):
                    own_values[key] = value
                else:
                    _expand_around(tree, key)
                    put(tree, key, value)
        except (ValueError, UnreadableError) as error:
            problems.origins.mark_overridden(key)
            problems.add(key, str(error))
    return own_values


def expand_short_form(tree: dict[str, Any], key: str) -> None:
    """Turns `model: NAME` into `model: {name: NAME}`, and so on, to make room for more keys."""
    value = find(tree, key)
    if isinstance(value, Scalar) and (value.is_null or key in SHORT_FORMS):
        put(tree, key, {} if value.is_null else {SHORT_FORMS[key]: value})


def _expand_around(tree: dict[str, Any], key: str) -> None:
    names = key.split(".")
    for depth in range(1, len(names)):
        expand_short_form(tree, ".".join(names[:depth]))


def _is_null(value: Any) -> bool:
    return isinstance(value, Scalar) and value.is_null


def _pin(tree: dict[str, Any], key: str, value: Any, problems: ConfigErrors) -> list[str]:
    """Takes out of the space each swept key that would otherwise undo this override."""
    parameters = tree.get("parameters")
    if not isinstance(parameters, dict):
        return []
    given: dict[str, Any] = {}
    put(given, key, value)
    expand_short_form(given, key)
    pinned = [
        swept
        for swept in parameters
        if find(given, swept) is not None or (_is_null(value) and is_within(swept, key))
    ]
    for swept in pinned:
        del parameters[swept]
        problems.warn(key, f"this pins {swept}, which is no longer swept")
    return pinned


def _set_parameter(tree: dict[str, Any], key: str, value: Any, problems: ConfigErrors) -> None:
    expand_short_form(tree, "parameters")
    parameters = tree.setdefault("parameters", {})
    if not isinstance(parameters, dict):
        raise ValueError("parameters must be a mapping of dotted keys")
    swept, _, part = key.rpartition(".")
    is_part = isinstance(value, list if part == "values" else Scalar) or swept in parameters
    if swept and part in SPACE_KEYS and is_part and key not in parameters:
        entry = parameters.get(swept)
        # Giving values drops the range, and giving a bound drops the values.
        if part == "when" and isinstance(entry, list | dict):
            entry = parameters[swept] = entry if isinstance(entry, dict) else {"values": entry}
        elif part == "values" or not isinstance(entry, dict) or "values" in entry:
            kept = {"when": entry["when"]} if isinstance(entry, dict) and "when" in entry else {}
            entry = parameters[swept] = kept
            problems.origins.mark_overridden(f"parameters.{swept}")
        entry[part] = value
        if _is_null(value):
            del entry[part]
        # What is wrong with the whole range now comes from the command line too.
        problems.origins.mark_overridden(f"parameters.{swept}", keep_inner=True)
    elif not _is_null(value):
        parameters[key] = value
    elif parameters.pop(key, None) is None:
        hint = f" {suggestion(key, parameters)}" if parameters else ""
        raise ValueError(f"it is not swept, so there is nothing to remove.{hint}")
    problems.origins.mark_overridden(f"parameters.{key}")
