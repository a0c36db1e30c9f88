"""Places an earlier trial in today's space, and compares it with the trial that would be trained there."""

import json
from copy import deepcopy
from typing import Any

from orchestrator.config.dotted_keys import find, flatten, is_within, join, put
from orchestrator.config.loader import LoadedConfig
from orchestrator.config.schema.search_space import Params, applies, as_sampled, holds, index_of
from orchestrator.config.swept_secrets import without_checksums
from orchestrator.config.uris import without_secrets
from orchestrator.sweep.reuse.conditions import Conditions
from orchestrator.sweep.reuse.earlier import EarlierTrial
from trials.masking.names import MASK
from trials.masking.settings import doubtful_values
from trials.records import Evaluated

_RATE = "training.learning_rate"
# A built-in task's fingerprints stand for these, so its files may move.
_PLACES = ("model.name", "data.files")


class Mismatch(Exception):
    """Says why an earlier trial is not one of today's."""


def params_today(earlier: EarlierTrial, loaded: LoadedConfig) -> Params:
    """Returns its values of today's swept keys, be they swept, fixed or defaults then. Raises Mismatch."""
    tree = deepcopy(earlier.settings)
    if earlier.config["search"]["learning_rate_scaling"] != "none":  # Its settings have the scaled rate.
        put(tree, _RATE, find(earlier.config, _RATE))
    known = _defaults(earlier, loaded) | flatten(tree) | earlier.trial.params
    params: Params = {}
    for key, space in loaded.config.parameters.items():
        if applies(space, params):
            if not holds(space, value := known.get(key, find(tree, key))):
                raise Mismatch(f"{key} {'was not set' if value is None else 'is outside the space'}")
            params[key] = as_sampled(space, value)
    return loaded.with_links(params)


def check_same(earlier: EarlierTrial, params: Params, loaded: LoadedConfig, conditions: Conditions) -> None:
    """Raises Mismatch unless a trial with these params would repeat the earlier one."""
    _check_settings(earlier, params, loaded)
    arguments = earlier.started.arguments
    strategy = arguments.get("eval_strategy")
    # A script that does not evaluate by itself is evaluated after each epoch.
    is_added = (
        loaded.catalog.script and strategy == "no" and "eval_strategy" not in earlier.settings["training"]
    )
    evaluates_each_epoch = is_added or (strategy == "epoch" and not arguments.get("eval_delay"))
    for before in earlier.conditions:
        if difference := conditions.difference(before, params, evaluates_each_epoch):
            raise Mismatch(difference)
    best = [each for each in earlier.records(Evaluated) if each.score == earlier.trial.score]
    if best and not any(map(conditions.still_has, best)):
        raise Mismatch(
            "its score is from an evaluation inside an epoch, which today's scheduler does not make"
        )


def _check_settings(earlier: EarlierTrial, params: Params, loaded: LoadedConfig) -> None:
    settings = dict(loaded.settings(params))
    before, now = _values(earlier.settings), _values(json.loads(json.dumps(without_secrets(settings))))
    for key, value in earlier.trial.params.items():
        is_hidden = before.get(key) == MASK or without_checksums(value) != value
        if is_hidden and value != params.get(key, find(settings, key)):  # It was swept.
            raise Mismatch(f"{key} has changed")
    for key in set(doubtful_values(settings)).difference(earlier.trial.params):
        raise Mismatch(f"{key} is masked like a secret, but may be a setting that has changed")
    defaults = _defaults(earlier, loaded)
    for key in now | before:
        is_place = not loaded.catalog.custom_trainer and any(is_within(key, each) for each in _PLACES)
        # A default is on record only if the earlier trial has left the key out.
        was = before.get(key, defaults.get(key, ...))
        if not is_place and index_of(now.get(key, ...), [was]) is None:
            raise Mismatch(f"{key} was {_shown(was)}, and is now {_shown(now.get(key, ...))}")
    # Your code may turn something on for an empty mapping, as `model.lora: {}` does for a built-in task.
    if keys := _mappings(earlier.settings) ^ _mappings(settings):
        raise Mismatch(f"{min(keys)} is {{}} in one config, and not set in the other")


def _values(settings: dict[str, Any]) -> dict[str, Any]:
    """Leaves out a script's null arguments, which it does not get. Beside a list they would remove one."""
    values = flatten(settings)
    if "script.argv" in values:
        return values
    return {key: each for key, each in values.items() if not (each is None and is_within(key, "script.args"))}


def _mappings(tree: dict[str, Any], outer: str = "") -> set[str]:
    inner = {join(outer, name): each for name, each in tree.items() if isinstance(each, dict)}
    return set(inner).union(*(_mappings(each, key) for key, each in inner.items()))


def _defaults(earlier: EarlierTrial, loaded: LoadedConfig) -> dict[str, Any]:
    """A custom Trainer may read any key with a default of its own, so none of its defaults is known."""
    arguments = {} if loaded.catalog.custom_trainer else earlier.started.arguments
    return {f"training.{name}": value for name, value in arguments.items()}


def _shown(value: Any) -> str:
    return "not set" if value is ... else json.dumps(value, ensure_ascii=False)
