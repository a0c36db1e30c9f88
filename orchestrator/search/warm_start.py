"""Finds the best settings of earlier sweeps that a new one can begin with."""

import contextlib
from collections.abc import Sequence

from orchestrator.config.schema.search_space import Params, Space, applies, as_sampled, fits_in
from orchestrator.ledger.event_log import read_state
from orchestrator.ledger.sweep_dir import SweepFolder
from trials.errors import InputError


def first_settings(
    space: Space, count: int, newest_first: Sequence[SweepFolder], given: Sequence[Params] = ()
) -> list[Params]:
    """Returns those `given`, then `count` of the best of the earlier sweeps. All lie in today's space."""
    found = _usable(space, given, [])
    wanted = len(found) + count
    for folder in newest_first:
        if len(found) >= wanted:
            break
        with contextlib.suppress(InputError):  # a ledger that cannot be read only teaches nothing
            found = _usable(space, [trial.params for trial in read_state(folder.ledger).ranking()], found)
    return found[:wanted]


def _usable(space: Space, candidates: Sequence[Params], found: list[Params]) -> list[Params]:
    found = list(found)
    for old in candidates:
        params = {key: old[key] for key, values in space.items() if key in old and applies(values, old)}
        if fits_in(space, params) and params not in found:
            found.append({key: as_sampled(space[key], value) for key, value in params.items()})
    return found
