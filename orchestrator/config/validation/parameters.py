"""Reads the `parameters` section into a search space."""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from difflib import get_close_matches
from typing import Any

from pydantic import Field
from pydantic.fields import FieldInfo

from orchestrator.config.dotted_keys import MAX_DEPTH, enclosing_keys, find
from orchestrator.config.parsing.scalars import Scalar, as_node, as_yaml_value, shown
from orchestrator.config.schema.catalog import FREE_FORM, Catalog, Setting
from orchestrator.config.schema.plain_data import as_plain_data
from orchestrator.config.schema.script_names import to_the_script
from orchestrator.config.schema.search_space import (
    Choice,
    Range,
    Space,
    as_sampled,
    count,
    extremes,
    holds,
    index_of,
    is_number,
)
from orchestrator.config.schema.sections import SWEEPABLE_SECTIONS
from orchestrator.config.validation.type_checker import Checker
from trials.errors import suggestion

RANGE_KEYS, LINK_KEYS = ("min", "max", "log", "step"), ("from", "times")
SPACE_KEYS = ("values", *RANGE_KEYS, "when", "guess", *LINK_KEYS)
_MAX_VALUES_SHOWN = 8
_FORMS = "{values: [...]} or {min: ..., max: ...}"
_STEP = Setting("step", FieldInfo.from_annotated_attribute(float, Field(gt=0)))
_LOG = Setting("log", FieldInfo.from_annotation(bool))


def read_parameters(
    tree: dict[str, Any], pinned: Mapping[str, Any], checker: Checker
) -> tuple[dict[str, Choice | Range], dict[str, dict[str, Any]]]:
    """Returns the valid spaces and the links as they are written, and records an error for each other entry.

    `pinned` holds the values from --set that have no place in the tree.
    """
    node, errors = tree.get("parameters"), checker.errors
    if node is None:
        return {}, {}
    if not isinstance(node, dict):
        errors.add("parameters", f"got {shown(node)}, but it must map dotted keys to {_FORMS}, or be auto")
        return {}, {}
    parameters: dict[str, Choice | Range] = {}
    links = {}
    for key, entry in node.items():
        place = f"parameters.{key}"
        try:
            setting = swept_setting(key, checker.catalog)
            if outer := next((outer for outer in enclosing_keys(key)[1:] if outer in node), None):
                raise ValueError(f"{outer} is swept as a whole, so no key under it can be. Keep one of them")
            if is_link(entry):
                links[key] = entry
            elif space := _entry(setting, entry, parameters, tree, pinned, checker):
                parameters[key] = space
        except ValueError as error:
            errors.add(place, str(error))
            continue
        section, dot, _ = key.partition(".")
        if (
            dot
            and checker.catalog.is_custom_key(key)
            and (near := get_close_matches(section, SWEEPABLE_SECTIONS, cutoff=0.8))
        ):
            errors.warn(place, f"this goes to your function as a key of its own. Did you mean {near[0]}?")
    return parameters, links


def is_link(entry: Any) -> bool:
    return isinstance(entry, dict) and not entry.keys().isdisjoint(LINK_KEYS)


def value_in(space: Choice | Range, setting: Setting, node: Any, checker: Checker) -> Any:
    """Returns a written value as a trial would have it. Raises ValueError if the space lacks it."""
    if not isinstance(node, Scalar) and isinstance(space, Range):
        raise ValueError(f"got {shown(node)}, but it must be {_described(space)}")
    if isinstance(node, list) and not any(isinstance(each, list | dict) for each in extremes(space)):
        raise ValueError(f"got a list, but it must be {_described(space)}")
    value = as_plain_data(checker.typed(setting, node))
    # Where the key has no type, a number may be quoted, or spelled otherwise than in the space.
    if not holds(space, value) and isinstance(value, str) and Any in setting.kinds:
        value = as_yaml_value(Scalar(value))
    if isinstance(space, Range) and space.integer and isinstance(value, float) and value.is_integer():
        value = int(value)
    if not holds(space, value):
        raise ValueError(f"got {shown(node)}, but it must be {_described(space)}. Change it, or the space")
    return as_sampled(space, value)


def _described(space: Choice | Range) -> str:
    if isinstance(space, Choice):
        texts = (
            "null" if each is None else shown(as_node(each)) for each in space.values[:_MAX_VALUES_SHOWN]
        )
        more = ", ..." if len(space.values) > _MAX_VALUES_SHOWN else ""
        return f"one of the listed values ({', '.join(dict.fromkeys(texts))}{more})"
    steps = f" in steps of {space.step}" if space.step else ""
    return f"a {'whole ' if space.integer else ''}number from {space.min} to {space.max}{steps}"


def swept_setting(key: str, catalog: Catalog) -> Setting:
    # Hydra's names may hold these other marks.
    name = r"[\w+/@-]+" if catalog.script and key.startswith("script.args.") else r"[\w-]+"
    if not re.fullmatch(rf"{name}(\.{name})*", key) or key.count(".") >= MAX_DEPTH:
        raise ValueError("a swept key is names joined by dots, such as training.learning_rate")
    is_custom = catalog.is_custom_key(key)
    if key in catalog.sweepable_sections or (key in ("script.args", "script.env") and not is_custom):
        example = "script.args" if key == "script" else key
        raise ValueError(
            f"a whole section cannot be swept. Name one key on one line, as in {example}.KEY: [...]"
        )
    if key.partition(".")[0] in catalog.sweepable_sections:
        return catalog.find(key)
    if is_custom and catalog.script:
        is_trainers = key in (catalog.fields(catalog.find("training")) or ())
        hint = f". For its Trainer, use training.{key}" if is_trainers else ""
        raise ValueError(f"a script gets no keys of your own naming. {to_the_script(key)}{hint}")
    if is_custom and (catalog.custom_trainer or catalog.task is None):
        return Setting(key, FREE_FORM)
    if catalog.script:
        raise ValueError("only keys under script.args, script.env and training can be swept")
    sweepable = [setting.key for setting in catalog.sweepable]
    near = [other for other in sweepable if other.endswith(f".{key}")] or get_close_matches(key, sweepable)
    hint = f". Did you mean {near[0]}?" if near and is_custom else ""
    custom = ", and keys of your own naming," if catalog.custom_trainer else ""
    raise ValueError(f"only keys under model, data and training{custom} can be swept{hint}")


def _entry(
    setting: Setting,
    entry: Any,
    earlier: Space,
    tree: dict[str, Any],
    pinned: Mapping[str, Any],
    checker: Checker,
) -> Choice | Range | None:
    place, extras = f"parameters.{setting.key}", {}
    if isinstance(entry, dict):
        entry = dict(entry)
        extras = {name: entry.pop(name) for name in ("when", "guess") if name in entry}
        if extras and not entry:
            raise ValueError(f"got only {' and '.join(extras)}, but it must also have values, or min and max")
    space = _space(setting, entry, place, checker)
    # A null guess, as from an empty variable, is none, unless null is one of the values.
    if space and "guess" in extras and (extras["guess"] is not None or holds(space, None)):
        try:
            guess = value_in(space, setting, extras["guess"], checker)
            space = (
                replace(space, guess=(guess,)) if isinstance(space, Choice) else replace(space, guess=guess)
            )
        except ValueError as error:
            checker.errors.add(f"{place}.guess", str(error))
    if space and extras.get("when") is not None:
        when = _condition(extras["when"], f"{place}.when", earlier, tree, pinned, checker)
        return None if when is None else replace(space, when=when)
    return space


def _space(setting: Setting, entry: Any, place: str, checker: Checker) -> Choice | Range | None:
    if isinstance(entry, list):
        return _choice(setting, entry, place, checker)
    if not isinstance(entry, dict):
        raise ValueError(f"got {shown(entry)}, but it must be {_FORMS}")
    if unknown := [name for name in entry if name not in SPACE_KEYS]:
        for name in unknown:
            checker.errors.add(f"{place}.{name}", f"no such setting. {suggestion(name, SPACE_KEYS)}")
        return None
    if set(entry) == {"values"}:
        if not isinstance(entry["values"], list):
            raise ValueError(f"got {shown(entry['values'])} for values, but it must be a list, as in [1, 2]")
        return _choice(setting, entry["values"], f"{place}.values", checker)
    if "values" in entry or not {"min", "max"} <= set(entry):
        raise ValueError(f"got {{{', '.join(entry)}}}, but it must be {_FORMS}")
    return _range(setting, entry, place, checker)


def _choice(setting: Setting, items: list[Any], place: str, checker: Checker) -> Choice | None:
    if not items:
        raise ValueError("the list of values is empty. Give at least one")
    values = [checker.check(setting, item, f"{place}[{index}]") for index, item in enumerate(items)]
    if checker.errors.found_in(*(f"{place}[{index}]" for index in range(len(items)))):
        return None
    values = as_plain_data(values)
    seen = set()
    for value in values:
        identity = value if is_number(value) else json.dumps(value, sort_keys=True)
        if identity in seen:
            comma = any(isinstance(item, Scalar) and item.with_next for item in items)
            fix = "Write a fraction with a point, not a comma" if comma else "List each value once"
            raise ValueError(f"the value {value!r} is listed twice. {fix}")
        seen.add(identity)
    return Choice(values)


def _range(setting: Setting, entry: dict[str, Any], place: str, checker: Checker) -> Range | None:
    if not any(kind in setting.kinds for kind in (int, float, Any)):
        raise ValueError(f"{setting.key} is not a number, so it takes {{values: [...]}} and not a range")
    low, high = (_bound(setting, entry[name], f"{place}.{name}", checker) for name in ("min", "max"))
    log = "log" in entry and checker.check(_LOG, entry["log"], f"{place}.log")
    if low is None or high is None or log is None:
        return None
    if low == high:
        raise ValueError(f"the range is empty: min and max are both {low:g}. For one value, write [{low:g}]")
    if low > high:
        raise ValueError(f"min ({low:g}) must be under max ({high:g})")
    if log and low <= 0:
        raise ValueError(f"a log range needs bounds above 0, but min is {low:g}")
    step = checker.check(_STEP, entry["step"], f"{place}.step") if "step" in entry else None
    if step and log:
        raise ValueError("a log range takes no step")
    if step and count(Range(low, high, step=step)) < 2:
        raise ValueError(f"a step of {step:g} is wider than the range")
    # Checking has given each bound its field's type, or left it as written where there is none.
    if isinstance(low, int) and isinstance(high, int) and (not step or step.is_integer()):
        return Range(low, high, log, integer=True, step=step and int(step))
    if int in setting.kinds:
        raise ValueError(f"{setting.key} is a whole number, so its step must be one too")
    return Range(float(low), float(high), log, step=step)


def _bound(setting: Setting, node: Any, place: str, checker: Checker) -> float | None:
    # A bound is never text, so neither its quotes nor its spelling mean anything.
    setting = Setting("bound", FREE_FORM) if Any in setting.kinds else setting
    value = checker.check(setting, replace(node, quoted=False) if isinstance(node, Scalar) else node, place)
    if is_number(value):
        return value
    if not checker.errors.found_in(place):
        checker.errors.add(place, f"got {shown(node)}, but a bound must be a number")
    return None


def _condition(
    node: Any, place: str, earlier: Space, tree: dict[str, Any], pinned: Mapping[str, Any], checker: Checker
) -> dict[str, list[Any]] | None:
    """Returns the values that each key must have, or None if a fixed or pinned key has another."""
    if not isinstance(node, dict):
        expected = "map swept keys to values, as in {training.optim: sgd}"
        raise ValueError(f"got {shown(node)} for when, but it must {expected}")
    condition, can_hold = {}, True
    for key, written in node.items():
        if checker.errors.found_in(f"parameters.{key}"):
            return None
        if is_link(tree["parameters"].get(key)):
            raise ValueError(f"when names {key}, which is linked. Name the key that it follows")
        fixed = None if key in tree["parameters"] else pinned.get(key, find(tree, key))
        if not isinstance(earlier.get(key), Choice) and fixed is None:
            listed = [name for name, space in earlier.items() if isinstance(space, Choice)]
            hint = suggestion(key, listed) if listed and key not in tree["parameters"] else ""
            message = f"when names {key}, which must be listed above it with {{values: [...]}}. {hint}"
            raise ValueError(message.strip())
        is_declared = key.partition(".")[0] in checker.catalog.sweepable_sections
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
