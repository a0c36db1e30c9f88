"""Delivers the records of sweeps that ended, or died, while MLflow could not be reached."""

from collections.abc import Callable
from contextlib import closing, suppress

from orchestrator.config.loader import LoadedConfig
from orchestrator.ledger.event_log import Ledger
from orchestrator.ledger.events import MlflowMoved
from orchestrator.ledger.reader import DRIVER_DIED, closing_events
from orchestrator.ledger.summary import write_summary
from orchestrator.ledger.sweep_dir import Locked, SweepFolder
from orchestrator.tracking.writer import Writer, delivered_bytes


def sync_sweeps(loaded: LoadedConfig, warn: Callable[[str], None]) -> bool:
    """Returns whether everything has arrived. It skips a running sweep, which delivers its own records."""
    for folder in reversed(SweepFolder.newest_first(loaded.config.output_dir, loaded.config.name)):
        with suppress(Locked), folder.locked(), closing(Ledger(folder.ledger)) as ledger:
            if ledger.state.status == "running":
                for event in closing_events(ledger.state, "interrupted", DRIVER_DIED):
                    ledger.append(event)
            if delivered_bytes(folder) == folder.ledger.stat().st_size:
                continue
            stored, now = ledger.state.config["mlflow"], loaded.resolved()["mlflow"]
            if ledger.state.run_id is not None and stored != now:
                warn(f"{folder.path} is left out: its runs are in {', '.join(stored.values())}")
                continue
            if stored != now:
                ledger.append(MlflowMoved(now))
            writer = Writer(
                loaded.config.mlflow, folder, ledger, warn, loaded.path, overrides=loaded.overrides
            )
            writer.connect()
            if not writer.finish():
                return False
            write_summary(ledger.state, folder)
    return True
