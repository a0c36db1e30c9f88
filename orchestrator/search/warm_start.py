"""Finds the best settings of earlier sweeps that a new one can begin with."""

import contextlib
from collections.abc import Sequence

from orchestrator.config.loader import LoadedConfig
from orchestrator.config.schema.search_space import Params, applies, as_drawn, fits_in
from orchestrator.ledger.event_log import read_state
from orchestrator.ledger.sweep_dir import SweepFolder
from trials.errors import InputError


def first_settings(loaded: LoadedConfig, given: Sequence[Params] = ()) -> list[Params]:
    """Those `given`, and then the latest sweep's best before an older one's. All lie in today's space."""
    config = loaded.config
    found = _usable(loaded, given, [])
    wanted = len(found) + config.search.warm_start
    for folder in SweepFolder.newest_first(config.output_dir, config.name):
        if len(found) >= wanted:
            break
        with contextlib.suppress(InputError):  # a ledger that cannot be read only teaches nothing
            found = _usable(loaded, [trial.params for trial in read_state(folder.ledger).ranking()], found)
    return found[:wanted]


def _usable(loaded: LoadedConfig, candidates: Sequence[Params], found: list[Params]) -> list[Params]:
    parameters, found = loaded.config.parameters, list(found)
    for old in candidates:
        params = {key: old[key] for key, space in parameters.items() if key in old and applies(space, old)}
        if fits_in(parameters, params) and params not in found:
            found.append({key: as_drawn(parameters[key], value) for key, value in params.items()})
    return found
