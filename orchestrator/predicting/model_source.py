"""Finds the folder of a model given as a path, a Hub name or a registered model."""

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from orchestrator.config import uris
from orchestrator.tracking.connection import with_fix
from orchestrator.tracking.failures.causes import StoreError
from orchestrator.tracking.models.client import REGISTRY_VARIABLE, Client, registry_uri
from orchestrator.tracking.models.packaging import WEIGHTS
from trials.errors import InputError
from trials.prediction.model_info import MODEL_SUFFIXES
from trials.storage import StorageFailed

REGISTERED = re.compile(r"models:/(?P<name>[^/@]+)(?:@(?P<alias>[^/@]+)|/(?P<version>\d+))")
HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


@contextmanager
def model_folder(model: str, tracking_uri: str | None) -> Iterator[Path]:
    if model.startswith("models:"):
        with tempfile.TemporaryDirectory(prefix="predict-", ignore_cleanup_errors=True) as scratch:
            yield _from_registry(model, tracking_uri, scratch)
    elif (path := Path(model).expanduser().absolute()).is_dir():
        yield path / WEIGHTS if (path / "MLmodel").exists() else path
    elif path.exists():
        raise InputError(
            f"{model}: this is a file. MODEL comes first, and is the folder that has config.json"
        )
    else:
        yield _from_hub(model)


def _from_hub(name: str) -> Path:
    from huggingface_hub import snapshot_download

    if not HUB_NAME.fullmatch(name):
        raise InputError(f"{name}: no such folder. Give a model's folder, a Hub name or models:/name@alias")

    def download(without: str) -> Path:
        patterns = [f"*{suffix}" for suffix in MODEL_SUFFIXES if suffix != without]
        return Path(str(snapshot_download(name, allow_patterns=patterns, ignore_patterns="*/*")))

    try:
        folder = download(without=".bin")  # Many models have their weights in both forms.
        return folder if any(folder.glob("*.safetensors")) else download(without=".safetensors")
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"{name}: no such folder, and the Hub did not give a model of that name: {cause}"
        ) from error


def _from_registry(model: str, given_uri: str | None, scratch: str) -> Path:
    wanted = REGISTERED.fullmatch(model)
    if not wanted:
        raise InputError(f"{model}: write a registered model as models:/name@alias or models:/name/version")
    tracking_uri, name = _checked_uri(model, given_uri), wanted["name"]
    uri = registry_uri(tracking_uri)
    source = "--tracking-uri" if uri == tracking_uri else REGISTRY_VARIABLE
    _refuse_missing_database(uri, source)
    try:
        client = Client(tracking_uri, uri)
        version = wanted["version"] or client.get_model_version_by_alias(name, wanted["alias"]).version
        with client.as_default():
            folder = client.download(name, version, Path(scratch)) / WEIGHTS
    except StoreError as error:
        problem = f"{model}: the registry at {uris.redact_uri(uri)} did not give it ({with_fix(error, uri)})"
        if error.is_transient:
            raise StorageFailed(problem) from error
        raise InputError(f"{problem}. Check the name and {source}") from error
    if not folder.is_dir():
        raise InputError(f"{model}: it has no Hugging Face folder at {WEIGHTS}. Register it with `retrain`")
    return folder


def _checked_uri(model: str, given: str | None) -> str:
    uri = given or os.environ.get("MLFLOW_TRACKING_URI") or registry_uri("")
    if not uri:
        raise InputError(f"{model}: which registry? Give --tracking-uri, or set MLFLOW_TRACKING_URI")
    try:
        uri = uris.tracking_uri(uri, Path.cwd())
    except ValueError as error:
        raise InputError(f"--tracking-uri: {error}") from None
    _refuse_missing_database(uri, "--tracking-uri")
    return uri


def _refuse_missing_database(uri: str, source: str) -> None:
    if (database := uris.database_file(uri)) and not database.is_file():  # MLflow would make an empty one.
        raise InputError(f"{source}: there is no database at {database}. Give the sweep's own")
