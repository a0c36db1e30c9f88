"""Manages one model's versions in MLflow's registry. After any kill, the alias is on a version that loads.

A new version is `pending` until the alias has moved to it. `reconcile` finishes or undoes that.
"""

import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orchestrator.config.uris import redact_uri
from orchestrator.tracking.connection import described, import_mlflow, unless_error, with_fix
from orchestrator.tracking.failures.causes import StoreError
from orchestrator.tracking.models.client import REGISTRY_VARIABLE, Client, RegistryError, registry_uri
from orchestrator.tracking.models.packaging import DoesNotLoad, package, package_custom, smoke_test
from orchestrator.tracking.names import storable
from trials.errors import InputError, SettingError
from trials.storage import StorageFailed

# A custom Trainer's version has its own format, so that an earlier release does not try to score it.
BUILT_IN_FORMAT, FORMAT = 1, 2
_MISSING, _EXISTS = "RESOURCE_DOES_NOT_EXIST", "RESOURCE_ALREADY_EXISTS"
_NO_REGISTRY = ("FEATURE_DISABLED", "NOT_IMPLEMENTED")
_CHECK_TAG = "retrain.write_check"
MAX_DESCRIPTION_LENGTH = 5000  # PostgreSQL refuses a longer one.
_UNFIT = {  # by the URI's scheme
    "databricks": "the workspace registry of Databricks, which has no aliases",
    "databricks-uc": "Unity Catalog, which needs a signature, and these models have none",
    "uc": "the open-source Unity Catalog, in which MLflow can set neither aliases nor tags",
}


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


Check = Callable[[Path, Version], None]  # It raises DoesNotLoad.


@contextmanager
def open_registry(tracking_uri: str, name: str, alias: str, scratch: Path) -> Iterator["Registry"]:
    """Turns the errors of MLflow into `InputError` if a setting is at fault, or else `StorageFailed`."""
    import_mlflow()
    from mlflow.exceptions import MlflowException

    own_uri = registry_uri(tracking_uri)

    def refusal(uri: str, problem: str) -> InputError:
        if uri == tracking_uri:
            return SettingError("mlflow.tracking_uri", problem)
        return InputError(f"{REGISTRY_VARIABLE}: {problem}")

    elsewhere = f"Set {REGISTRY_VARIABLE} to an MLflow server or a database with a registry"
    if unfit := _UNFIT.get(own_uri.partition(":")[0].lower()):
        raise refusal(own_uri, f"the registry would be {unfit}. {elsewhere}")
    try:
        client = Client(tracking_uri, own_uri)
        with client.as_default():
            yield Registry(client, name, alias, scratch)
    except StoreError as error:
        is_registry = isinstance(error, RegistryError)
        uri = own_uri if is_registry else tracking_uri
        problem = f"cannot use MLflow at {redact_uri(uri)}: {with_fix(error, uri)}"
        if is_registry and (error.status in (404, 501) or error.error_code in _NO_REGISTRY):
            raise refusal(uri, f"{problem}. It has no model registry. {elsewhere}") from None
        if error.is_about_a_setting or isinstance(error, _NotWritable):
            raise refusal(uri, problem) from None
        raise StorageFailed(problem) from None
    except MlflowException as error:  # Packaging a model raises it too, as on a full disk.
        raise StorageFailed(described(error, tracking_uri)) from None


class _NotWritable(RegistryError):
    pass


class Registry:
    def __init__(self, client: Client, name: str, alias: str, scratch: Path) -> None:
        self.client, self.name, self.alias = client, name, alias
        self.subject = f"{name}@{alias}"
        self.scratch = scratch  # an empty folder for the job's own use

    def check_writable(self) -> None:
        """Makes a change and undoes it, so that a sweep does not end with a winner that cannot be stored."""
        client, name = self.client, self.name
        try:
            if unless_error(_MISSING, client.get_registered_model, name):
                client.set_registered_model_tag(name, _CHECK_TAG, "")
                unless_error(_MISSING, client.delete_registered_model_tag, name, _CHECK_TAG)
                return
            unless_error(_EXISTS, client.create_registered_model, name)
            if not self._versions():
                with suppress(RegistryError):  # An empty model that stays does no harm.
                    client.delete_registered_model(name)
        except RegistryError as error:
            if error.is_transient:
                raise
            raise _NotWritable(*error.args) from error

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
        self.client.upload(run_id, folder, "model")
        shutil.rmtree(folder)
        if unless_error(_MISSING, self.client.get_registered_model, self.name) is None:
            unless_error(_EXISTS, self.client.create_registered_model, self.name)
        tags = {f"retrain.{key}": json.dumps(value) for key, value in facts.items()}
        tags |= {"retrain.status": "pending", "retrain.sweep": sweep}
        source = f"{self.client.get_run(run_id).info.artifact_uri}/model"
        if self.client.is_registry_apart and source.startswith(("/", "file:", "mlflow-artifacts:")):
            source = f"runs:/{run_id}/model"  # A server takes those only for a run of its own.

        def find(client: Any) -> Any:
            return next((each for each in self._search(client) if each.tags.items() >= tags.items()), None)

        arguments = self.name, source, run_id, tags, None, storable(reason)[:MAX_DESCRIPTION_LENGTH]
        return self._read(self.client.create_once(find, "create_model_version", *arguments))

    def download(self, version: Version) -> Path:
        target = self.scratch / f"version-{version.number}"
        target.mkdir(exist_ok=True)
        try:
            return self.client.download(self.name, str(version.number), target)
        except StoreError as error:
            self.version(version.number)  # This raises if MLflow itself is down.
            raise CannotDownload(described(error, self.client.tracking_uri)) from error

    def move_alias(self, version: Version, away_from: Version | None, check: Check) -> None:
        """Moves the alias, once the version has been loaded from the registry and checked."""
        folder = self.download(version)
        if version.is_custom:  # Its weights are only hashed, which takes no memory.
            smoke_test(folder, is_custom=True)
        else:
            check(folder, version)
        if self.champion_number() != (away_from and away_from.number):
            raise StorageFailed(f"someone moved the alias {self.alias} of {self.name} while this job ran")
        self.client.set_registered_model_alias(self.name, self.alias, str(version.number))
        self.mark(version, "promoted")

    def mark(self, version: Version, status: str) -> None:
        self.client.set_model_version_tag(self.name, str(version.number), "retrain.status", status)

    def delete(self, version: Version) -> None:
        unless_error(_MISSING, self.client.delete_model_version, self.name, str(version.number))

    def _aliases(self) -> dict[str, Any]:
        model = unless_error(_MISSING, self.client.get_registered_model, self.name)
        return {} if model is None else model.aliases

    def _versions(self) -> list[Version]:
        return [self._read(each) for each in self._search(self.client)]

    def _search(self, client: Any) -> list[Any]:
        """Returns the latest versions, which include any that are pending."""
        return client.search_model_versions(f"name='{self.name}'", 50, ["version_number DESC"])

    def _read(self, found: Any) -> Version:
        version = Version(int(found.version), found.tags)
        if (version.value("format") or 0) > FORMAT:
            problem = f"version {version.number} of {self.name} is from a newer release"
            raise InputError(f"{problem}. Upgrade to use it")
        return version
