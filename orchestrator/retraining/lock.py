"""Lets one job at a time change a registered model."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from orchestrator.config.schema.field_types import registered_name
from orchestrator.config.schema.sections import RetrainConfig
from orchestrator.config.uris import database_file
from orchestrator.ledger.sweep_dir import take_lock
from orchestrator.tracking.models.client import registry_uri
from orchestrator.tracking.models.registry import Registry, open_registry
from trials.errors import SettingError


def model_name(rules: RetrainConfig, sweep_name: str) -> str:
    try:
        return registered_name(rules.model or sweep_name)
    except ValueError as error:
        raise SettingError("retrain.model", str(error)) from None


@contextmanager
def locked_registry(name: str, alias: str, tracking_uri: str, output_dir: Path) -> Iterator[Registry]:
    """Opens the registry under the model's lock."""
    database = database_file(registry_uri(tracking_uri))
    place = database.parent if database else output_dir
    lock, scratch = place / f".retrain-{name}.lock", place / f".retrain-{name}.files"
    with take_lock(lock, f"another job is working on the model {name}, and holds {lock}"):
        try:
            shutil.rmtree(scratch, ignore_errors=True)
            scratch.mkdir()
            with open_registry(tracking_uri, name, alias, scratch) as registry:
                yield registry
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
