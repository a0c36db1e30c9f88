"""Finds the sweep to resume, and refuses a resume that would change its results."""

import math
from typing import Any

from orchestrator.config.dotted_keys import flatten, is_within
from orchestrator.config.loader import LoadedConfig
from orchestrator.config.schema.catalog import Catalog
from orchestrator.config.schema.sections import SearchConfig
from orchestrator.config.secrets import with_masks_of
from orchestrator.ledger.event_log import read_state
from orchestrator.ledger.moves import Move, Place
from orchestrator.ledger.state import SweepState
from orchestrator.ledger.sweep_dir import SweepFolder
from orchestrator.preflight.inputs import BASE_MODEL, CODE, GIT_COMMIT, Inputs
from trials.errors import InputError
from trials.spec import Affects

_LIMITS = ("max_trials", "max_minutes", "max_device_hours", "patience")


def sweep_to_resume(loaded: LoadedConfig) -> SweepFolder | None:
    """Returns the latest sweep if it can go on, else this config's latest unfinished one, else the latest."""
    config = loaded.config
    folders = SweepFolder.begun_by(loaded)
    for folder in folders:
        state = read_state(folder.ledger)
        is_unfinished = state.status in ("running", "interrupted")
        if folder is folders[0]:
            if is_unfinished or is_extended(state, config.search):
                return folder
        elif is_unfinished and can_go_on(loaded, state, state.inputs):
            return folder
    return next(iter(folders), None)


def unseen_sweeps(loaded: LoadedConfig) -> str | None:
    """Returns a warning for a config that has no sweep, where another of its name has some."""
    output_dir, name = loaded.config.output_dir, loaded.config.name
    if SweepFolder.of_config(loaded) or not SweepFolder.all_in(output_dir / name):
        return None
    return (
        f"the sweeps in {output_dir / name} are another {loaded.path.name}'s, so this one does not resume, "
        f"learn from or clear them. If it is the same config in a new folder, set `name: {name}`"
    )


def can_go_on(loaded: LoadedConfig, state: SweepState, inputs: dict[str, str]) -> bool:
    return not differences(state, as_begun(loaded, state).resolved(), inputs, str(loaded.path.parent))


def as_begun(loaded: LoadedConfig, state: SweepState) -> LoadedConfig:
    """Keeps the default scheduler of the release that began the sweep."""
    began_with_asha = state.config and state.config["scheduler"]["type"] == "asha"
    return loaded.with_earlier_default() if began_with_asha else loaded


def is_extended(state: SweepState, search: SearchConfig) -> bool:
    before = state.config["search"]
    return any((getattr(search, key) or math.inf) > (before.get(key) or math.inf) for key in _LIMITS)


def how_to_extend(search: SearchConfig) -> str:
    keys = [f"search.{key}" for key in _LIMITS if getattr(search, key)]
    return f"Raise {' or '.join(keys)} to extend it."


def differences(
    state: SweepState, config: dict[str, Any], inputs: dict[str, str], config_folder: str = ""
) -> list[str]:
    """A path that has only moved with the project is no difference."""
    move = Move(Place.of(state), Place(config, config_folder, is_today=True))
    catalog, before, now = Catalog(config["task"]), flatten(move(state.config)), flatten(config)
    # The sweep's files and runs stay where they are. Until it has runs, a mistyped address can be put right.
    pinned = ["storage", *(["mlflow"] if state.run_id else [])]

    def is_refused(key: str) -> bool:
        if key not in before and catalog.is_default(key, now[key]):  # the key is newer than the sweep
            return False
        return Affects.RESULTS in catalog.affects(key) or any(is_within(key, each) for each in pinned)

    # A bug in the code may be fixed. An earlier release did not record a custom Trainer's base model.
    free = {CODE, GIT_COMMIT} | ({BASE_MODEL} - state.inputs.keys())
    # A script's value names an input only while its file exists.
    gone = sorted(state.inputs.keys() - inputs.keys()) if catalog.script else []
    lines = [
        f"{key}: was {before.get(key, 'not set')}, is now {now.get(key, 'not set')}"
        for key in before | now
        if before.get(key) != with_masks_of(before.get(key), now.get(key), key) and is_refused(key)
    ]
    lines += [
        f"the {name.removesuffix(' files')} has changed: "
        f"its fingerprint was {state.inputs.get(name)}, is now {inputs.get(name)}"
        for name in [*inputs, *gone]
        if name not in free and state.inputs.get(name) != inputs.get(name)
    ]
    tier = max((each.tier for each in state.trials.values()), default=0)
    if tier > len(config["resources"]["tiers"]):
        lines.append(f"resources.tiers: a trial runs on tier {tier}, which is no longer listed")
    return lines


def refuse_changes(loaded: LoadedConfig, folder: SweepFolder, state: SweepState, inputs: Inputs) -> None:
    fingerprints = inputs.fingerprints(state.fingerprint_format)
    if lines := differences(state, loaded.resolved(), fingerprints, str(loaded.path.parent)):
        lines += [f"{path} differs" for path in inputs.changed_since(state.inputs, state.fingerprint_format)]
        listed = "".join(f"\n  {line}" for line in lines)
        raise InputError(
            f"{loaded.path}: cannot resume {folder.path}, because its results would change:{listed}\n"
            "Put these back, or run without --resume to start a new sweep"
        )
