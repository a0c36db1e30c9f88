"""Keeps a config's secrets out of what is stored, and compares configs that were stored without them."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from orchestrator.config.dotted_keys import is_within, join, map_values
from orchestrator.config.parsing.env_vars import substitute
from orchestrator.config.parsing.errors import ConfigErrors
from orchestrator.config.schema.search_space import Choice, Params, Range, index_of
from orchestrator.config.schema.sections import SweepConfig
from trials.masking import known
from trials.masking.known import Secrets
from trials.masking.names import MASK
from trials.masking.settings import environment_secrets, find_secrets, masked

# By swept key, each value that holds a secret: as the search and the records have it, and as a trial gets it.
SweptSecrets = dict[str, list[tuple[Any, Any]]]


def written_secrets(tree: dict[str, Any], pinned: dict[str, Any], errors: ConfigErrors) -> Secrets:
    """Returns the secrets of a config that is not checked yet, so that its errors cannot quote them."""
    texts = map_values(lambda node, _: node and node.text, substitute(tree | pinned, "", errors.scratch()))
    # Every config has this word, and it is many a database's password.
    found = find_secrets(texts) | environment_secrets(os.environ)
    return found | Secrets(public=["mlflow"])


def masked_params(params: Params, secrets: Secrets) -> Params:
    return {key: masked(value, secrets, f"parameters.{key}") for key, value in params.items()}


def mask_swept(
    config: SweepConfig, secrets: Secrets, errors: ConfigErrors
) -> tuple[SweepConfig, SweptSecrets]:
    """Returns the config with its swept values masked. Refuses values that would then be the same."""
    hidden: SweptSecrets = {}
    parameters: dict[str, Choice | Range] = {}
    for key, space in config.parameters.items():
        when = {other: _masked_each(other, values, secrets) for other, values in space.when.items()}
        parameters[key] = replace(space, when=when)
        if isinstance(space, Choice) and (shown := _masked_each(key, space.values, secrets)) != space.values:
            hidden[key] = [pair for pair in zip(shown, space.values, strict=True) if pair[0] != pair[1]]
            guess = tuple(_masked_each(key, list(space.guess), secrets))
            parameters[key] = Choice(shown, when, guess)
            if any(index_of(value, shown) != index for index, value in enumerate(shown)):
                errors.add(
                    f"parameters.{key}",
                    "these values differ only in a secret, which is not recorded, so their trials could not "
                    "be told apart. Sweep a name for each, and look its secret up in your code",
                )
    if not hidden:
        return config, {}
    start_with = [masked_params(each, secrets) for each in config.search.start_with]
    search = config.search.model_copy(update={"start_with": start_with})
    return config.model_copy(update={"parameters": parameters, "search": search}), hidden


def unmasked_params(params: Mapping[str, Any], hidden: SweptSecrets) -> Params:
    return {
        key: next((real for shown, real in hidden.get(key, ()) if shown == value), value)
        for key, value in params.items()
    }


def with_masks_of(stored: Any, today: Any, key: str = "") -> Any:
    """Returns today's masked config, with the stored value wherever only the masking differs.

    An earlier release stored some secrets in clear, and masked what is none, as in `/@me/`.
    """
    if isinstance(stored, dict) and isinstance(today, dict):
        return {name: with_masks_of(stored.get(name), each, join(key, name)) for name, each in today.items()}
    return stored if _is_same(key, masked(stored, known.current(), key), today) else today


def _is_same(key: str, stored: Any, today: Any) -> bool:
    if isinstance(stored, list) and isinstance(today, list) and len(stored) == len(today):
        return all(_is_same(key, *pair) for pair in zip(stored, today, strict=True))
    if not isinstance(stored, str) or MASK not in stored or not isinstance(today, str) or stored == today:
        return type(stored) is type(today) and stored == today
    if stored == MASK:  # A swept value must be found again by its mask.
        return not is_within(key, "parameters")
    # It masked a password up to the last @, and an option up to the next one.
    parts = (re.escape(MASK + "@"), re.escape(MASK))
    pattern = re.escape(stored).replace(parts[0], r"\S*@").replace(parts[1], r"[^&;\s]*")
    return bool(re.fullmatch(pattern, str(today)))


def _masked_each(key: str, values: list[Any], secrets: Secrets) -> list[Any]:
    return [masked(value, secrets, f"parameters.{key}") for value in values]
