"""Holds the samplers, one in each file. `config.schema.registries` names them."""

from pkgutil import resolve_name

import optuna

from orchestrator.config.schema.registries import SAMPLERS
from orchestrator.config.schema.search_space import Space
from orchestrator.config.schema.sections import SearchConfig
from orchestrator.search.samplers.base import Sampler
from orchestrator.search.samplers.imported import ImportedSampler
from trials.errors import SettingError


def make_sampler(search: SearchConfig, space: Space, code_folder: str) -> Sampler:
    """Builds the sampler that `search.method` names. A module of the user's is sought in `code_folder`."""
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    if search.method not in SAMPLERS:
        return ImportedSampler(space, search.seed, search.method, search.method_kwargs, code_folder)
    if search.method_kwargs:
        problem = f"{search.method} takes none. They are for a sampler such as optuna.samplers:TPESampler"
        raise SettingError("search.method_kwargs", problem)
    return resolve_name(SAMPLERS[search.method])(space, search.seed)
