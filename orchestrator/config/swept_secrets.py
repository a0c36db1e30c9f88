"""Masks swept values, and keeps apart those that differ only in a secret."""

import hashlib
import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any

from orchestrator.config.dotted_keys import map_values
from orchestrator.config.schema.search_space import Choice, Params, Range
from orchestrator.config.schema.sections import SweepConfig
from trials.errors import SettingError
from trials.masking.known import Secrets
from trials.masking.names import CHECKSUM, MASK, has_checksum
from trials.masking.settings import masked

# By swept key, each value that holds a secret: as the search and the records have it, and as a trial gets it.
SweptSecrets = dict[str, list[tuple[Any, Any]]]


class SweptMasks:
    """Adds a checksum to each mask that several of a key's values would share.

    Such a secret is what the sweep compares. A place in the list would not show that it has changed or moved.
    """

    def __init__(self, secrets: Secrets, listed: Mapping[str, list[Any]] | None = None) -> None:
        self.secrets = secrets
        self._counts = Counter(
            (key, repr(masked(value, secrets, f"parameters.{key}")))
            for key, values in (listed or {}).items()
            for value in values
        )

    @classmethod
    def of_stored(cls, secrets: Secrets, config: dict[str, Any]) -> "SweptMasks":
        spaces = config.get("parameters", {})
        return cls(secrets, {key: each["values"] for key, each in spaces.items() if "values" in each})

    def value(self, key: str, value: Any) -> Any:
        shown = masked(value, self.secrets, f"parameters.{key}")
        if shown == value or self._counts[key, repr(shown)] < 2:
            return shown
        checksum = _checksum(json.dumps(value, sort_keys=True))
        return map_values(lambda each, _: f"{each} #{checksum}" if MASK in str(each) else each, shown)

    def values(self, key: str, values: list[Any]) -> list[Any]:
        return [self.value(key, each) for each in values]

    def params(self, params: Params) -> Params:
        return {key: self.value(key, value) for key, value in params.items()}

    def conditions(self, when: dict[str, list[Any]]) -> dict[str, list[Any]]:
        return {key: self.values(key, values) for key, values in when.items()}

    def stored_config(self, config: dict[str, Any]) -> dict[str, Any]:
        """Masks a resolved config. An earlier release stored its swept values in clear."""
        shown: dict[str, Any] = masked(config, self.secrets)
        for key, space in config.get("parameters", {}).items():
            if "values" in space:
                shown["parameters"][key]["values"] = self.values(key, space["values"])
            if "when" in space:
                shown["parameters"][key]["when"] = self.conditions(space["when"])
        return shown


def mask_swept(config: SweepConfig, secrets: Secrets) -> tuple[SweepConfig, SweptSecrets]:
    listed = {key: space.values for key, space in config.parameters.items() if isinstance(space, Choice)}
    masks = SweptMasks(secrets, listed)
    hidden: SweptSecrets = {}
    parameters: dict[str, Choice | Range] = {}
    for key, space in config.parameters.items():
        when = masks.conditions(space.when)
        parameters[key] = replace(space, when=when)
        if isinstance(space, Choice) and (shown := masks.values(key, space.values)) != space.values:
            hidden[key] = [pair for pair in zip(shown, space.values, strict=True) if pair[0] != pair[1]]
            parameters[key] = Choice(shown, when, tuple(masks.values(key, list(space.guess))))
    if not hidden:
        return config, {}
    search = config.search.model_copy(update={"start_with": [*map(masks.params, config.search.start_with)]})
    return config.model_copy(update={"parameters": parameters, "search": search}), hidden


def unmasked_params(params: Mapping[str, Any], hidden: SweptSecrets) -> Params:
    """Raises SettingError rather than give a trial the mask of a value that is gone."""
    found = {}
    for key, value in params.items():
        reals = [real for shown, real in hidden.get(key, ()) if shown == value]
        if len(reals) != 1 and without_checksums(value) != value:
            raise SettingError(
                f"parameters.{key}", f"no single value is the masked {value}. List it as it was"
            )
        found[key] = reals[0] if reals else value
    return found


def without_checksums(tree: Any) -> Any:
    return map_values(lambda each, _: CHECKSUM.sub("", each) if has_checksum(each) else each, tree)


@lru_cache(4096)
def _checksum(text: str) -> str:
    """It is short and slow to work out, so that it helps little in guessing the secret."""
    return hashlib.scrypt(text.encode(), salt=b"swept value", n=2**14, r=8, p=1, dklen=3).hex()
