"""Finds the settings that a sweep begins with: the user's, and the best of earlier sweeps."""

import contextlib
from collections.abc import Sequence

from orchestrator.config.loader import LoadedConfig
from orchestrator.config.schema.search_space import Params, Space, applies, as_sampled, fits_in
from orchestrator.ledger.event_log import read_state
from orchestrator.ledger.moves import Place
from orchestrator.ledger.state import SweepState
from orchestrator.ledger.sweep_dir import SweepFolder
from trials.errors import InputError


def first_settings(loaded: LoadedConfig, state: SweepState, given: Sequence[Params] = ()) -> list[Params]:
    """Returns those `given` that lie in today's space, then `search.start_with`, then the warm start's.

    A resumed sweep keeps its own, and takes the entries that `search.start_with` has gained.
    """
    space, search = loaded.config.parameters, loaded.config.search
    found = list(state.first_settings) if state.config else _usable(space, given, [])
    found += [each for each in search.start_with if each not in found]
    if state.config:
        return found
    wanted = len(found) + search.warm_start
    for folder in SweepFolder.begun_by(loaded):
        if len(found) >= wanted:
            break
        with contextlib.suppress(InputError):  # a ledger that cannot be read only teaches nothing
            earlier = read_state(folder.ledger)
            earlier.move_to(Place.today(loaded))
            found = _usable(space, [trial.params for trial in earlier.ranking()], found)
    return found[:wanted]


def _usable(space: Space, candidates: Sequence[Params], found: list[Params]) -> list[Params]:
    found = list(found)
    for old in candidates:
        params = {key: old[key] for key, values in space.items() if key in old and applies(values, old)}
        if fits_in(space, params) and params not in found:
            found.append({key: as_sampled(space[key], value) for key, value in params.items()})
    return found
