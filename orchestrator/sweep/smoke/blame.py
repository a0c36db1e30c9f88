"""Finds the swept values that are to blame for the settings that fail."""

import itertools
from collections.abc import Sequence

from orchestrator.config.schema.search_space import Params

MAX_KEYS_BLAMED = 3


def blamed_values(failing: Params, others: Sequence[Params], running: Sequence[Params]) -> Params:
    """Returns the fewest values that no `running` setting has together, or none if none runs.

    Of several such sets, it takes the one that most of the `others` that fail share.
    """
    for size in range(MAX_KEYS_BLAMED + 1):
        parts = ({key: failing[key] for key in keys} for keys in itertools.combinations(failing, size))
        if unseen := [part for part in parts if not any(has(each, part) for each in running)]:
            return max(unseen, key=lambda part: sum(has(each, part) for each in others))
    return failing


def has(params: Params, part: Params) -> bool:
    # Unlike `==`, repr tells true from 1.
    return all(key in params and repr(params[key]) == repr(value) for key, value in part.items())
