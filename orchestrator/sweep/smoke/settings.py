"""Says which of a sweep's settings differ in whether they can run."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

from orchestrator.config.dotted_keys import find, flatten, put
from orchestrator.config.loader import LoadedConfig
from orchestrator.config.schema.catalog import Catalog
from orchestrator.config.schema.links import followers
from orchestrator.config.schema.search_space import (
    Choice,
    Params,
    Range,
    applies,
    corners,
    extremes,
    grid,
    grid_size,
    is_number,
)
from orchestrator.preflight.checks import GPU_SWITCHES
from trials.spec import Affects, Settings
from trials.training.smoke.rows import MAX_EXTREMES

MAX_COMBINATIONS, MAX_SETTINGS, MAX_SUSPECTS = 12, 32, 8
# A model's positions may be fewer than its config says, by those that it keeps for padding.
SPARE_POSITIONS = 8
_GPU_KEYS = (
    "model.kernels",
    *(f"{outer}.{name}" for outer in ("training", "script.args") for name in GPU_SWITCHES),
)

Changes = Mapping[str, Any]  # None removes a key.


def distinct_settings(loaded: LoadedConfig) -> list[Params]:
    """Returns every combination of the values that matter, or if too many, each such value once."""
    parameters = loaded.config.parameters
    deciding = {key for space in parameters.values() for key in space.when}
    reduced = {
        key: Choice(extremes(space) if key in deciding else _values(key, space, loaded), space.when)
        for key, space in parameters.items()
    }
    if grid_size(reduced) <= MAX_COMBINATIONS:
        return list(grid(reduced))
    # The corners share their other values, so two bad first values would fail them all.
    last: Params = {}
    for key, space in reduced.items():
        last |= {key: space.values[-1]} if applies(space, last) else {}
    first, *others = corners(reduced, MAX_SETTINGS + 1)
    return list({repr(params): params for params in (first, last, *others)}.values())


def _values(key: str, space: Choice | Range, loaded: LoadedConfig) -> list[Any]:
    values = extremes(space)
    if not all(map(is_number, values)):
        return values
    ends = list(dict.fromkeys((min(values), max(values))))
    linked = followers(key, loaded.links)
    if any(Affects.MEMORY in loaded.catalog.affects(each) for each in (key, *linked)):
        return values if all(isinstance(each, int) for each in values) else ends
    # Any batch that holds all the rows is like any other.
    has_small_batch = key == "training.batch_size" and ends[0] <= MAX_EXTREMES
    return ends if has_small_batch or "training.batch_size" in linked else ends[:1]


def without_gpu(settings: Settings) -> Changes:
    """Returns the changes that turn off what only a GPU can try."""
    return {key: False for key in _GPU_KEYS if settings.get(key) is True}


def suspects(settings: Settings, catalog: Catalog) -> list[Changes]:
    """Returns changes of one key each, by which to find the key that makes every setting fail."""
    sections = (
        ("training.",) if catalog.custom_trainer else ("training.", "model.config.", "model.generation.")
    )
    found: list[Changes] = [
        {key: None}
        for key, value in flatten(dict(settings)).items()
        if key.startswith(sections) and (Affects.MEMORY in catalog.affects(key) or not is_number(value))
        # A name with a dot in it cannot be addressed, and an option that is off cannot be at fault.
        if key in settings and not (value is None and key in catalog.options)
    ]
    if not catalog.custom_trainer:
        length = settings["data.max_length"] - SPARE_POSITIONS
        found = [{key: None} for key in ("model.quantization", "model.lora") if settings.get(key)] + found
        found = [{"data.max_length": length}, *found] if length > SPARE_POSITIONS else found
    return found[:MAX_SUSPECTS]


def changed(settings: Settings, changes: Changes) -> Settings:
    tree = deepcopy(dict(settings))
    for key, value in changes.items():
        outer, _, name = key.rpartition(".")
        if value is None:
            del find(tree, outer)[name]
        else:
            put(tree, key, value)
    return Settings(tree)
