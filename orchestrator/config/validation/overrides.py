"""Applies `--set KEY=VALUE` to the written config, before anything is checked."""

import re
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

from orchestrator.config.dotted_keys import MAX_DEPTH, enclosing_keys, find, is_within, put
from orchestrator.config.parsing.env_vars import text_at
from orchestrator.config.parsing.errors import ConfigErrors, UnreadableError
from orchestrator.config.parsing.scalars import Scalar
from orchestrator.config.parsing.yaml_tree import parse
from orchestrator.config.schema.sections import SHORT_FORMS, SweepConfig, is_short_form
from orchestrator.config.validation.parameters import LINK_KEYS, SPACE_KEYS, is_link
from orchestrator.config.validation.script import ARGS, nest_dotted_names
from orchestrator.config.validation.usual_space import usual_space
from trials.errors import suggestion
from trials.tasks import is_script


@dataclass
class Overridden:
    # These have no place in the tree: pinned custom keys, and arguments where `script.args` is a list.
    custom_values: dict[str, Any]
    ever_swept: set[str]  # These keys were under `parameters` at some point.
    is_auto: bool


def apply_overrides(tree: dict[str, Any], overrides: Sequence[str], errors: ConfigErrors) -> Overridden:
    """Changes the tree, and puts the task's usual space in place of `parameters: auto`."""
    # The usual space depends on keys that a later override may change, such as the task.
    final = deepcopy(tree)
    _apply(final, overrides, errors.scratch(), lambda: {})
    return _apply(tree, overrides, errors, lambda: usual_space(tree, final, errors))


def _apply(
    tree: dict[str, Any], overrides: Sequence[str], errors: ConfigErrors, auto: Callable[[], dict[str, Any]]
) -> Overridden:
    custom_values: dict[str, Any] = {}
    ever_swept: set[str] = set()
    is_auto = False

    def note_parameters() -> None:
        nonlocal is_auto
        if text_at(tree, "parameters", errors) == "auto":
            tree["parameters"], is_auto = auto(), True
        if isinstance(tree.get("parameters"), dict):
            ever_swept.update(tree["parameters"])

    nest_dotted_names(tree, errors)
    note_parameters()
    for override in overrides:
        key, equals, text = override.partition("=")
        key = key.strip() or equals or repr(key)
        try:
            if not equals or not re.fullmatch(r"[^.\s]+(\.[^.\s]+)*", key) or key.count(".") >= MAX_DEPTH:
                raise ValueError("write KEY=VALUE, such as training.learning_rate=1e-4")
            # Anything else is one value, so that text such as `,` or `summarize: ` needs no YAML quotes.
            value = parse(text)[0] if text.lstrip().startswith(("[", "{", '"', "'")) else Scalar(text)
            if (swept := key.removeprefix("parameters.")) != key:
                _set_parameter(tree, swept, value, errors)
                for custom in list(custom_values):
                    if is_within(swept, custom) or is_within(custom, swept):
                        del custom_values[custom]
            else:
                errors.source_map.mark_overridden(key)
                pinned = _pin(tree, key, value, errors)
                joins_list = key.startswith(f"{ARGS}.") and isinstance(find(tree, ARGS), list)
                if joins_list or (_is_custom_key(key, tree) and (key in pinned or key in custom_values)):
                    custom_values[key] = value
                else:
                    custom_values = {
                        other: each for other, each in custom_values.items() if not is_within(other, key)
                    }
                    for outer in reversed(enclosing_keys(key)[1:]):
                        expand_short_form(tree, outer)
                    put(tree, key, value)
                    nest_dotted_names(tree, errors)
        except (ValueError, UnreadableError) as error:
            errors.source_map.mark_overridden(key)
            errors.add(key, str(error))
        is_auto &= key != "parameters"
        note_parameters()
    return Overridden(custom_values, ever_swept, is_auto)


def expand_short_form(tree: dict[str, Any], key: str) -> None:
    """Turns `model: NAME` into `model: {name: NAME}`, and so on, so that it can take more keys."""
    value = find(tree, key)
    if _is_null(value) or is_short_form(key, value):
        put(tree, key, {} if _is_null(value) else {SHORT_FORMS[key]: value})


def _is_custom_key(key: str, tree: dict[str, Any]) -> bool:
    section, task = key.partition(".")[0], tree.get("task")
    if section == "script":  # A build function may have a parameter of this name.
        return section not in tree and not (isinstance(task, Scalar) and is_script(task.text))
    return section not in SweepConfig.model_fields


def _is_null(value: Any) -> bool:
    return isinstance(value, Scalar) and value.is_null


def _pin(tree: dict[str, Any], key: str, value: Any, errors: ConfigErrors) -> list[str]:
    """Takes out of the space each swept key that would otherwise undo this override."""
    parameters = tree.get("parameters")
    if not isinstance(parameters, dict):
        return []
    given: dict[str, Any] = {}
    put(given, key, value)
    expand_short_form(given, key)
    removed = [swept for swept in parameters if _is_null(value) and is_within(swept, key)]
    pinned = [swept for swept in parameters if swept in removed or find(given, swept) is not None]
    for swept in pinned:
        del parameters[swept]
        errors.warn(key, f"this pins {swept}, which is no longer swept")
    return pinned


def _set_parameter(tree: dict[str, Any], key: str, value: Any, errors: ConfigErrors) -> None:
    expand_short_form(tree, "parameters")
    parameters = tree.setdefault("parameters", {})
    if not isinstance(parameters, dict):
        raise ValueError("parameters must be a mapping of dotted keys")
    swept, _, part = key.rpartition(".")
    is_part = isinstance(value, list if part == "values" else Scalar) or swept in parameters
    if swept and part in SPACE_KEYS and is_part and key not in parameters:
        entry = parameters.get(swept)
        # Giving a part of one form, such as a bound, drops any other form, such as the values.
        is_list = part == "values" or (isinstance(entry, dict) and "values" in entry)
        if part in ("when", "guess") and isinstance(entry, list | dict):
            entry = parameters[swept] = entry if isinstance(entry, dict) else {"values": entry}
        elif not isinstance(entry, dict) or is_list or is_link(entry) != (part in LINK_KEYS):
            keeps_when = isinstance(entry, dict) and "when" in entry and part not in LINK_KEYS
            entry = parameters[swept] = {"when": find(entry, "when")} if keeps_when else {}
            errors.source_map.mark_overridden(f"parameters.{swept}")
        entry[part] = value
        if _is_null(value):
            del entry[part]
        # What is wrong with the whole range now comes from the command line too.
        errors.source_map.mark_overridden(f"parameters.{swept}", keep_inner=True)
    elif not _is_null(value):
        parameters[key] = value
    elif parameters.pop(key, None) is None:
        hint = f" {suggestion(key, parameters)}" if parameters else ""
        raise ValueError(f"it is not swept, so there is nothing to remove.{hint}")
    errors.source_map.mark_overridden(f"parameters.{key}")
