"""Takes over a sweep whose folder may have been moved, copied or restored since it last ran."""

import json
from contextlib import suppress
from typing import Any

from orchestrator.config.loader import LoadedConfig
from orchestrator.config.uris import database_file
from orchestrator.ledger.event_log import Ledger, read_events
from orchestrator.ledger.events import SweepLinked, SweepStarted, TrialLinked
from orchestrator.ledger.listing import ownership
from orchestrator.ledger.moves import Move, Place
from orchestrator.ledger.state import SweepState
from orchestrator.ledger.summary import write_summary
from orchestrator.ledger.sweep_dir import SweepFolder
from orchestrator.tracking.database import stored_runs, tidy_database
from orchestrator.tracking.database.relocation import ARTIFACTS
from trials.spec import MODEL, OUTPUT
from trials.storage import write_atomically

_BASE = "base_model_name_or_path"


def origin(loaded: LoadedConfig) -> dict[str, Any]:
    """Returns the fields of `SweepStarted` by which a later command tells a move, and whose sweep it is."""
    files = ownership.config_files(loaded, SweepFolder.entries(loaded.config.output_dir, loaded.config.name))
    return {"config_folder": str(loaded.path.parent), "config_files": files}


def take_over(loaded: LoadedConfig, folder: SweepFolder, ledger: Ledger, heeds_gc: bool = False) -> None:
    """Puts the ledger's state in today's paths. Call it under the sweep's lock, before any new event.

    With `heeds_gc`, the runs that `mlflow gc` has removed from an ended sweep are not made again.
    """
    if not (state := ledger.state).config:
        return
    has_moved = _has_moved(folder, state)
    state.move_to(Place.today(loaded))
    _match_database(loaded, folder, ledger, has_moved, heeds_gc)
    if has_moved:
        point_adapters_at_their_base(loaded, folder)
        if state.status != "running":
            write_summary(state, folder)


def point_adapters_at_their_base(loaded: LoadedConfig, folder: SweepFolder) -> None:
    """A custom Trainer's adapter names its base model by an absolute path, from which PEFT loads it."""
    patterns = [f"trials/*/{name}/**/adapter_config.json" for name in (MODEL, OUTPUT)]
    if not (paths := [path for pattern in patterns for path in folder.path.glob(pattern)]):
        return
    starts = [event for event, _ in read_events(folder.ledger) if isinstance(event, SweepStarted)]
    moves = [Move(Place.of(start), Place.today(loaded)) for start in reversed(starts)]
    for path in paths:
        with suppress(ValueError, KeyError, TypeError, AttributeError):  # A script may write anything there.
            config = json.loads(path.read_bytes())
            places = (move.of_file(config[_BASE]) for move in moves)
            if base := next((each for each in places if each != config[_BASE]), None):
                write_atomically(path, json.dumps(config | {_BASE: base}, indent=2))


def _has_moved(folder: SweepFolder, state: SweepState) -> bool:
    """The summary is written again after a move, so only a killed sweep is found to have moved twice."""
    try:
        return json.loads(folder.summary.read_bytes())["directory"] != str(folder.path)
    except (OSError, ValueError, KeyError, TypeError):
        return state.config["output_dir"] != str(folder.output_dir)


def _match_database(
    loaded: LoadedConfig, folder: SweepFolder, ledger: Ledger, has_moved: bool, heeds_gc: bool
) -> None:
    """In a backup the database may be older than the ledger, which then fills it in."""
    state, uri = ledger.state, loaded.config.mlflow.tracking_uri
    database = database_file(uri)
    if database is None or database != database_file(state.config["mlflow"]["tracking_uri"]):
        return
    tidy_database(uri)
    run_ids = {trial.id: trial.run_id for trial in state.trials.values() if trial.run_id}
    if state.run_id is None or (runs := stored_runs(database, [state.run_id, *run_ids.values()])) is None:
        return
    is_open = runs.get(state.run_id) == "RUNNING"
    # `mlflow gc` deletes a run's files too.
    is_behind = is_open or (
        state.run_id not in runs and (database.parent / ARTIFACTS / state.run_id).is_dir()
    )
    if heeds_gc and not (has_moved or is_behind or state.status in ("running", "interrupted")):
        return
    lost = [trial_id for trial_id, run_id in run_ids.items() if run_id not in runs]
    if lost or state.run_id not in runs or (is_open and (has_moved or state.status != "running")):
        folder.delivered.unlink(missing_ok=True)  # A record that arrives twice is stored once.
    for trial_id in lost:
        ledger.append(TrialLinked(trial_id, None))
    if state.run_id not in runs:
        ledger.append(SweepLinked(None, None))
