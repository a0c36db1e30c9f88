"""Removes the folders of jobs that were killed before their sweep began."""

import shutil
from contextlib import suppress

from orchestrator.cluster.artifacts import ArtifactStore
from orchestrator.config.schema.sections import SweepConfig
from orchestrator.ledger import storage_record
from orchestrator.ledger.listing import LEDGER, time_in_name
from orchestrator.ledger.sweep_dir import LOCK, MAKERS_LOCK, Locked, SweepFolder, take_lock
from trials.errors import InputError
from trials.spec import CHECKPOINTS, LOG, MODEL
from trials.storage import Storage
from trials.worker import node_checks
from trials.worker.input_staging import INPUTS

_FILES = (LEDGER, storage_record.FILE, "retrain.json", "config.yaml")
_MADE_AT_START_UP = {LOCK, MAKERS_LOCK, INPUTS, "trials", "driver.log", *_FILES} | {
    f"{name}.draft" for name in _FILES
}


def clear_leftovers(config: SweepConfig) -> None:
    for path in (config.output_dir / config.name).glob("*/"):
        folder = SweepFolder(path)
        with suppress(Locked, OSError, ValueError, InputError):
            if _is_leftover(folder):
                with take_lock(path / MAKERS_LOCK, "it is being set up"), folder.locked(wait=0):
                    if _is_leftover(folder):  # Its sweep may have begun and ended in the meantime.
                        _remove(folder, config.storage)


def _is_leftover(folder: SweepFolder) -> bool:
    path = folder.path
    if time_in_name(path) is None or path.is_symlink() or folder.has_records():
        return False
    if not {each.name for each in path.iterdir()} <= _MADE_AT_START_UP or _has_trained(Storage(path)):
        return False
    # Beside an empty ledger, they are the copies that `search.reuse` makes. Otherwise the ledger is lost.
    has_weights = any(path.glob(f"trials/*/{MODEL}"))
    return not has_weights or (folder.ledger.exists() and folder.ledger.stat().st_size == 0)


def _has_trained(storage: Storage) -> bool:
    """Says whether a trial has run, in a sweep whose ledger is lost or is from an early backup."""
    trials = storage.root / "trials"
    trial_ids = filter(str.isdigit, storage.names_in(trials))
    return any(storage.names_in(trials / each) & {LOG, *CHECKPOINTS} for each in trial_ids)


def _remove(folder: SweepFolder, storage: str | None) -> None:
    record = storage_record.StorageRecord.read(folder)
    # A copy of the project has the original's leftovers too, and the storage may still be in use.
    is_own = record and storage and record == record.of(record.prefix, folder.path, storage)
    store = ArtifactStore(folder, storage if is_own else None, keep_models=0, warn=print)
    if _has_trained(store.storage):
        return
    node_checks.clean(store.storage)
    store.discard_weights([each.name for each in store.storage.root.glob("trials/*")])
    for path in (store.storage.root, folder.path):
        shutil.rmtree(path, ignore_errors=True)
