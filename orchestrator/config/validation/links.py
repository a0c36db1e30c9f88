"""Reads the `{from, times}` entries of `parameters`, and checks the values that they lead to."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from graphlib import CycleError, TopologicalSorter
from typing import Any

from pydantic.fields import FieldInfo

from orchestrator.config.dotted_keys import find, is_within
from orchestrator.config.parsing.errors import ConfigErrors
from orchestrator.config.parsing.scalars import Scalar, as_node, as_yaml_value, shown
from orchestrator.config.schema.catalog import Setting
from orchestrator.config.schema.links import Link, Links, followers
from orchestrator.config.schema.plain_data import as_plain_data
from orchestrator.config.schema.search_space import Choice, Range, Space, count, extremes, is_number
from orchestrator.config.schema.sections import SweepConfig
from orchestrator.config.schema.training_arguments import MUTABLE, takes_steps_or_fraction
from orchestrator.config.uris import without_secrets
from orchestrator.config.validation.parameters import LINK_KEYS, swept_setting
from orchestrator.config.validation.type_checker import Checker

MAX_LINKED_VALUES = 20_000
_VALUES_OF_A_RANGE = 16
_FROM = Setting("from", FieldInfo.from_annotation(str))
_TIMES = Setting("times", FieldInfo.from_annotation(float))


def read_links(entries: dict[str, dict[str, Any]], swept: list[str], checker: Checker) -> dict[str, Link]:
    """Returns the entries that are well formed, each after the one that it follows."""
    links = {}
    for key, entry in entries.items():
        if link := _read_link(entry, f"parameters.{key}", swept, checker):
            links[key] = link
    try:
        order = list(TopologicalSorter({key: [link.source] for key, link in links.items()}).static_order())
    except CycleError as error:
        cycle = error.args[1][::-1]
        fix = "Give one of them values or a range"
        checker.errors.add(f"parameters.{cycle[0]}", f"the links form a cycle: {' from '.join(cycle)}. {fix}")
        return {}
    return {key: links[key] for key in order if key in links}


def _read_link(entry: dict[str, Any], place: str, swept: list[str], checker: Checker) -> Link | None:
    errors = checker.errors
    if "from" not in entry or entry.keys() - set(LINK_KEYS):
        errors.add(place, f"got {{{', '.join(entry)}}}, but a link is {{from: KEY, times: N}} and no more")
        return None
    source = checker.check(_FROM, entry["from"], f"{place}.from")
    times = checker.check(_TIMES, entry.get("times", Scalar("1")), f"{place}.times")
    if times == 0:
        errors.add(f"{place}.times", "0 would give every trial the same value. Set the key to 0 instead")
    if source is None or not times:
        return None
    try:
        swept_setting(source, checker.catalog)
    except ValueError as error:
        errors.add(f"{place}.from", f"{shown(entry['from'])} cannot be followed: {error}")
        return None
    for other in swept:
        if other != source and (is_within(other, source) or is_within(source, other)):
            errors.add(f"{place}.from", f"{source} overlaps the swept {other}. Sweep and follow one key")
            return None
    return Link(source, int(times) if times.is_integer() and abs(times) < 2**53 else times)


@dataclass(frozen=True)
class _Values:
    """Holds the values that a key may have. Of a range it holds the bounds, and a few between them."""

    listed: list[Any]
    is_range: bool = False
    when: dict[str, list[Any]] = field(default_factory=dict)  # Elsewhere it has none.


def complete_links(
    links: Links, space: Space, fixed: dict[str, Any], ever_swept: Collection[str], checker: Checker
) -> dict[str, Link]:
    """Gives each link its values, checked as its own key's. `fixed` is the tree of other settings."""
    errors, total = checker.errors, 0
    known = {link.source: _values_of(space[link.source]) for link in links.values() if link.source in space}
    completed = {}
    for key, link in links.items():
        place = f"parameters.{key}"
        values = _with_fixed(known.get(link.source), find(fixed, link.source))
        # An override or a condition that leaves a swept key with no value takes its links along.
        is_idle = link.source in ever_swept and all(each is None for each in values.listed)
        if is_idle or errors.found_in(f"parameters.{link.source}"):
            continue
        if (total := total + len(values.listed)) > MAX_LINKED_VALUES:
            errors.add(place, f"the links lead to more values than the limit of {MAX_LINKED_VALUES:,}")
            break
        try:
            completed[key] = _complete(link, swept_setting(key, checker.catalog), values, checker)
        except ValueError as error:
            errors.add(place, str(error))
        else:
            # Where the source is null, the key keeps its fixed value, which its own followers then see.
            kept = [find(fixed, key)] if None in values.listed else []
            known[key] = replace(values, listed=completed[key].own_values + kept)
    return completed


def _values_of(space: Choice | Range) -> _Values:
    if isinstance(space, Choice):
        return _Values(space.values, when=space.when)
    if (size := count(space)) < math.inf:
        between = [space.at(steps) for steps in range(1, min(int(size) - 1, _VALUES_OF_A_RANGE))]
    else:  # Whole bounds must not hide that the numbers between them are fractions.
        between = [space.min + (space.max - space.min) / math.pi]
    return _Values([*extremes(space), *between], is_range=True, when=space.when)


def _with_fixed(swept: _Values | None, fixed: Any) -> _Values:
    """Adds the value that a key has wherever it is not swept."""
    if swept is None:
        return _Values([fixed])
    if swept.when and fixed is not None:
        return _Values([*swept.listed, fixed], swept.is_range)
    return swept


def _complete(link: Link, setting: Setting, values: _Values, checker: Checker) -> Link:
    source, given = link.source, [each for each in values.listed if each is not None]
    if not given:
        raise ValueError(f"{source} has no value to follow. Set it, or sweep it")
    if any(_is_secret(source, each) for each in given):
        raise ValueError(f"{source} holds a secret, and linked values are recorded. Set both keys instead")
    takes_numbers = any(kind in setting.kinds for kind in (int, float, Any))
    if not takes_numbers and (values.is_range or link.times != 1):
        what = "follow a range" if values.is_range else "take times"
        raise ValueError(f"{setting.key} is not a number, so it cannot {what}")
    wanted = given
    if values.is_range or link.times != 1 or (int in setting.kinds and all(map(is_number, given))):
        numbers = [_as_number(each, source) for each in given]
        link = replace(link, integer=_is_integer(link, setting, numbers))
        if not all(math.isfinite(link.product(each)) for each in numbers):
            raise ValueError(f"{link.times:g} times {source} is too large")
        if link.integer and not all(_is_whole(link, each) for each in numbers):
            rounding = f"{link.times:g} times {source} is not always a whole number, and is rounded to one"
            checker.errors.warn(f"parameters.{setting.key}", rounding)
        wanted = [link.scaled(each) for each in numbers]
    own = [_checked(setting, each, source, at, checker) for each, at in zip(wanted, given, strict=True)]
    return replace(link, source_values=given, own_values=own, when=values.when)


def _as_number(value: Any, source: str) -> float:
    # A script's 0.10 is kept as text, for its spelling.
    number = as_yaml_value(Scalar(value)) if isinstance(value, str) else value
    if not is_number(number):
        raise ValueError(f"{source} may be {shown(as_node(value))}, which is no number to multiply")
    return number


def _is_whole(link: Link, number: float) -> bool:
    return (product := link.product(number)) == product.to_integral_value()


def _is_integer(link: Link, setting: Setting, numbers: list[float]) -> bool:
    if Any in setting.kinds:
        return all(isinstance(each, int) and _is_whole(link, each) for each in numbers)
    is_count = takes_steps_or_fraction(setting.key) and max(map(link.product, numbers)) > 1
    return int in setting.kinds or is_count


def _checked(setting: Setting, value: Any, source: str, source_value: Any, checker: Checker) -> Any:
    try:
        return as_plain_data(checker.typed(setting, as_node(value)))
    except ValueError as error:
        raise ValueError(f"where {source} is {shown(as_node(source_value))}, {error}") from None


def _is_secret(key: str, value: Any) -> bool:
    return bool(without_secrets(value, key) != value)


def check_changing_sources(links: Links, config: SweepConfig, errors: ConfigErrors) -> None:
    """Reports each link whose source may change after its trial has started."""
    for key in followers("training.batch_size", links) if config.memory.on_oom == "shrink" else ():
        errors.warn(
            f"parameters.{key}", "a trial whose batch shrinks keeps the value for the batch that it asked for"
        )
    mutated = [key for key in MUTABLE if key in config.parameters and config.scheduler.type == "pbt"]
    for source in mutated:
        for key in (key for key in followers(source, links) if key not in MUTABLE):
            errors.add(
                f"parameters.{key}",
                f"pbt changes {source} in a running trial, where this key cannot follow. "
                "Sweep it on its own, or choose another scheduler",
            )
