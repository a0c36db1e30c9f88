"""Delivers the records of sweeps that ended, or died, while MLflow could not be reached."""

from contextlib import closing
from typing import Literal

from orchestrator.config.loader import LoadedConfig
from orchestrator.config.uris import database_file
from orchestrator.ledger.event_log import Ledger
from orchestrator.ledger.events import MlflowMoved
from orchestrator.ledger.reader import DRIVER_DIED, closing_events
from orchestrator.ledger.summary import write_summary
from orchestrator.ledger.sweep_dir import Locked, SweepFolder
from orchestrator.sweep.takeover import take_over
from orchestrator.tracking.failures import retries
from orchestrator.tracking.writer import Outcome, Warn, Writer, delivered_bytes
from trials.errors import InputError, SettingError

Synced = Outcome | Literal["running"]


def sync_sweeps(loaded: LoadedConfig, warn: Warn) -> bool:
    """Returns whether all records have arrived. Raises Locked if only running sweeps may still have some."""
    outcomes = sync_each(loaded, warn)
    if not outcomes:
        raise InputError(
            f"{loaded.path}: there is no sweep in {loaded.config.output_dir / loaded.config.name}, so "
            "nothing was sent. If the sweep had --set name or --set output_dir, give them here too"
        )
    if not {"delivered", "running"}.issuperset(outcomes.values()):
        return False
    if running := [folder.id for folder, outcome in outcomes.items() if outcome == "running"]:
        raise Locked(f"{', '.join(running)} is still running, and sends its own records. No others wait")
    return True


def sync_each(loaded: LoadedConfig, warn: Warn) -> dict[SweepFolder, Synced]:
    """Takes the config's sweeps from the oldest on, until MLflow proves to be down."""
    outcomes: dict[SweepFolder, Synced] = {}
    database = database_file(loaded.config.mlflow.tracking_uri)
    heeds_gc = database is None or database.exists()
    for folder in reversed(SweepFolder.begun_by(loaded)):
        outcomes[folder] = sync_sweep(loaded, folder, warn, heeds_gc)
        if outcomes[folder] == "down":
            break
    return outcomes


def sync_sweep(loaded: LoadedConfig, folder: SweepFolder, warn: Warn, heeds_gc: bool = True) -> Synced:
    try:
        with folder.locked(), closing(Ledger(folder.ledger)) as ledger:
            take_over(loaded, folder, ledger, heeds_gc)
            return _deliver(loaded, folder, ledger, warn)
    except Locked:
        return "running"
    except SettingError:
        raise
    except (InputError, PermissionError) as error:
        warn(f"{folder.path} is left out: {error}")
        return "incomplete"


def _deliver(loaded: LoadedConfig, folder: SweepFolder, ledger: Ledger, warn: Warn) -> Outcome:
    if ledger.state.status == "running":
        for event in closing_events(ledger.state, "interrupted", DRIVER_DIED):
            ledger.append(event)
    if delivered_bytes(folder) == folder.ledger.stat().st_size:
        return "delivered"
    stored, now = ledger.state.config["mlflow"], loaded.resolved()["mlflow"]
    if ledger.state.run_id is not None and stored != now:
        flags = " ".join(f"--set mlflow.{key}" for key in stored if stored[key] != now.get(key))
        warn(
            f"{folder.path} is left out: its runs are in {', '.join(stored.values())}. Name that with {flags}"
        )
        return "incomplete"
    if stored != now:
        warn(f"{folder.id} was meant for {', '.join(stored.values())}, and goes to {', '.join(now.values())}")
        ledger.append(MlflowMoved(now))
    mlflow, patience = loaded.config.mlflow, retries.PATIENCE_SECONDS
    writer = Writer(mlflow, folder, ledger, warn, loaded.path, overrides=loaded.overrides, patience=patience)
    writer.finish()
    if (outcome := writer.outcome()) != "down":
        write_summary(ledger.state, folder)
    return outcome
