"""Lets one job at a time change a registered model."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from orchestrator.config.loader import LoadedConfig
from orchestrator.config.schema.field_types import registered_name
from orchestrator.ledger.sweep_dir import Locked
from orchestrator.tracking.connection import database_file


def model_name(loaded: LoadedConfig) -> str:
    try:
        return registered_name(loaded.config.retrain.model or loaded.config.name)
    except ValueError as error:
        raise loaded.error("retrain.model", str(error)) from None


@contextmanager
def model_lock(loaded: LoadedConfig, name: str) -> Iterator[Path]:
    """Gives an empty folder for the job's own use. The kernel frees the lock when its holder dies."""
    database = database_file(loaded.config.mlflow.tracking_uri)
    place = database.parent if database else loaded.config.output_dir
    lock, scratch = FileLock(place / f".retrain-{name}.lock"), place / f".retrain-{name}.files"
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise Locked(f"another job is working on the model {name}, and holds {lock.lock_file}") from None
    try:
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir()
        yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
        lock.release()
