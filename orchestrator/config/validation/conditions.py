"""Reads a parameter's `when`."""

from typing import Any

from orchestrator.config.dotted_keys import find
from orchestrator.config.parsing.scalars import shown
from orchestrator.config.schema.catalog import FREE_FORM, Setting
from orchestrator.config.schema.search_space import Choice, Space, holds, index_of
from orchestrator.config.schema.sections import SWEEPABLE_SECTIONS, as_plain_data
from orchestrator.config.validation.type_checker import Checker
from trials.errors import suggestion


def read_condition(
    node: Any, place: str, earlier: Space, tree: dict[str, Any], checker: Checker
) -> dict[str, list[Any]] | None:
    """Returns the values that each key must have, or None if a fixed or pinned key has another."""
    if not isinstance(node, dict):
        expected = "map swept keys to values, as in {training.optim: sgd}"
        raise ValueError(f"got {shown(node)} for when, but it must {expected}")
    condition, can_hold = {}, True
    for key, written in node.items():
        if checker.errors.found_in(f"parameters.{key}"):
            return None
        fixed = None if key in tree["parameters"] else find(tree, key)
        if not isinstance(earlier.get(key), Choice) and fixed is None:
            listed = [name for name, space in earlier.items() if isinstance(space, Choice)]
            hint = suggestion(key, listed) if listed and key not in tree["parameters"] else ""
            message = f"when names {key}, which must be listed above it with {{values: [...]}}. {hint}"
            raise ValueError(message.strip())
        is_declared = key.partition(".")[0] in SWEEPABLE_SECTIONS
        setting = checker.catalog.find(key) if is_declared else Setting(key, FREE_FORM)
        items = written if isinstance(written, list) else [written]
        values = as_plain_data([checker.check(setting, item, place) for item in items])
        if fixed is not None:
            can_hold &= index_of(as_plain_data(checker.check(setting, fixed, key)), values) is not None
        elif unlisted := [value for value in values or [[]] if not holds(earlier[key], value)]:
            raise ValueError(f"when asks for {key} to be {unlisted[0]}, which is not among its values")
        else:
            condition[key] = values
    return condition if can_hold else None
