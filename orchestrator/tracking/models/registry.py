"""Manages one model's versions in MLflow's registry. After any kill, the alias is on a version that loads.

A new version is `pending` until the alias has moved to it. `reconcile` finishes or undoes that.
"""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orchestrator.config.uris import redact_uri
from orchestrator.tracking.connection import described, moving_weights, open_client, unless_error
from orchestrator.tracking.models.packaging import DoesNotLoad, package, package_custom, smoke_test
from trials.errors import InputError
from trials.storage import StorageFailed

# A custom Trainer's version has its own format, so that an earlier release does not try to score it.
BUILT_IN_FORMAT, FORMAT = 1, 2
_MISSING = "RESOURCE_DOES_NOT_EXIST"


class CannotDownload(DoesNotLoad):
    """Says that a version's files did not arrive, which may only mean that the artifact store is down."""


@dataclass(frozen=True)
class Version:
    number: int
    tags: dict[str, str]

    @property
    def status(self) -> str | None:
        return self.tags.get("retrain.status")

    @property
    def is_custom(self) -> bool:
        """Says whether a build function or a script made it."""
        return self.value("task") is not None

    def value(self, name: str) -> Any:
        """Returns a stored value, or None if the version lacks it, as one registered by hand does."""
        return json.loads(self.tags.get(f"retrain.{name}", "null"))


@contextmanager
def open_registry(uri: str, name: str, alias: str, scratch: Path) -> Iterator["Registry"]:
    """Opens the registry, and turns the errors of MLflow and its backends into `StorageFailed`."""
    try:
        yield Registry(open_client(uri), name, alias, scratch)
    except Exception as error:
        if not type(error).__module__.startswith(("mlflow", "sqlalchemy", "sqlite3", "requests")):
            raise
        raise StorageFailed(f"cannot use MLflow at {redact_uri(uri)}: {described(error, uri)}") from None


def download_model(
    client: Any, target: Path, name: str, version: str | None, alias: str | None = None
) -> Path:
    """Downloads a version, or else the version that has the alias, and returns its folder."""
    import mlflow

    version = version or client.get_model_version_by_alias(name, alias).version
    with moving_weights(client):
        return Path(mlflow.artifacts.download_artifacts(f"models:/{name}/{version}", dst_path=str(target)))


class Registry:
    def __init__(self, client: Any, name: str, alias: str, scratch: Path) -> None:
        import mlflow

        # Saving and loading a model take no client, and would use the process's default store.
        mlflow.set_tracking_uri(client.tracking_uri)
        mlflow.set_registry_uri(client.tracking_uri)
        self.client, self.name, self.alias = client, name, alias
        self.subject = f"{name}@{alias}"
        self.scratch = scratch  # an empty folder for the job's own use

    def champion(self) -> Version | None:
        number = self.champion_number()
        return None if number is None else self.version(number)

    def champion_number(self) -> int | None:
        number = self._aliases().get(self.alias)
        return None if number is None else int(number)

    def version(self, number: int) -> Version | None:
        found = unless_error(_MISSING, self.client.get_model_version, self.name, str(number))
        return found and self._read(found)

    def made_by(self, sweep: str) -> Version | None:
        return next((each for each in self._versions() if each.tags.get("retrain.sweep") == sweep), None)

    def reconcile(self, resumed_sweep: str | None = None) -> None:
        """Finishes or deletes the versions that a killed job left pending, except that of `resumed_sweep`."""
        aliased = {int(number) for number in self._aliases().values()}
        for version in self._versions():
            if version.status == "pending" and version.number in aliased:
                self.mark(version, "promoted")
            elif version.status == "pending" and version.tags["retrain.sweep"] != resumed_sweep:
                self.delete(version)

    def register(
        self, weights: Path, run_id: str, sweep: str, facts: dict[str, Any], evaluation: dict[str, Any] | None
    ) -> Version:
        """Only a custom Trainer's model has an `evaluation`."""
        folder, reason = self.scratch / "package", facts["reason"]
        if evaluation is None:
            package(weights, folder)
        else:
            package_custom(weights, folder, evaluation)
        facts = {"format": BUILT_IN_FORMAT if evaluation is None else FORMAT} | facts
        with moving_weights(self.client):
            self.client.log_artifacts(run_id, str(folder), "model")
        shutil.rmtree(folder)
        if unless_error(_MISSING, self.client.get_registered_model, self.name) is None:
            self.client.create_registered_model(self.name)
        tags = {f"retrain.{key}": json.dumps(value) for key, value in facts.items()}
        tags |= {"retrain.status": "pending", "retrain.sweep": sweep}
        source = f"{self.client.get_run(run_id).info.artifact_uri}/model"
        return self._read(self.client.create_model_version(self.name, source, run_id, tags, None, reason))

    def download(self, version: Version) -> Path:
        target = self.scratch / f"version-{version.number}"
        target.mkdir(exist_ok=True)
        try:
            return download_model(self.client, target, self.name, str(version.number))
        except Exception as error:
            self.version(version.number)  # This raises if MLflow itself is down.
            raise CannotDownload(described(error, self.client.tracking_uri)) from error

    def move_alias(self, version: Version, away_from: Version | None) -> None:
        """Moves the alias, once the version has been loaded from the registry and checked."""
        smoke_test(self.download(version), version.is_custom)
        if self.champion_number() != (away_from and away_from.number):
            raise StorageFailed(f"someone moved the alias {self.alias} of {self.name} while this job ran")
        self.client.set_registered_model_alias(self.name, self.alias, str(version.number))
        self.mark(version, "promoted")

    def mark(self, version: Version, status: str) -> None:
        self.client.set_model_version_tag(self.name, str(version.number), "retrain.status", status)

    def delete(self, version: Version) -> None:
        self.client.delete_model_version(self.name, str(version.number))

    def _aliases(self) -> dict[str, Any]:
        model = unless_error(_MISSING, self.client.get_registered_model, self.name)
        return {} if model is None else model.aliases

    def _versions(self) -> list[Version]:
        """Returns the latest versions, which include any that are pending."""
        found = self.client.search_model_versions(f"name='{self.name}'", 50, ["version_number DESC"])
        return [self._read(each) for each in found]

    def _read(self, found: Any) -> Version:
        version = Version(int(found.version), found.tags)
        if (version.value("format") or 0) > FORMAT:
            problem = f"version {version.number} of {self.name} is from a newer release"
            raise InputError(f"{problem}. Upgrade to use it")
        return version
