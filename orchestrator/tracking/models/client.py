"""Opens the tracking store and the registry for a command that cannot go on without them."""

import functools
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from orchestrator.config import uris
from orchestrator.tracking.connection import environment, moving_weights, open_client
from orchestrator.tracking.database import tidy_database
from orchestrator.tracking.failures.causes import StoreError, diagnosed
from orchestrator.tracking.failures.private_futures import abandon_thread_pools
from orchestrator.tracking.failures.retries import retried, within
from trials.errors import InputError

T = TypeVar("T")

REGISTRY_VARIABLE = "MLFLOW_REGISTRY_URI"
CALL_SECONDS = 180  # with all retries, however long a Retry-After asks for


class RegistryError(StoreError):
    """Comes from a call to the registry, which may be another store than that of the runs."""


def registry_uri(tracking_uri: str) -> str:
    if not (given := os.environ.get(REGISTRY_VARIABLE)):
        return tracking_uri
    if given.startswith("uc:"):  # It has a second scheme after this one.
        return given
    try:
        return uris.tracking_uri(given, Path.cwd())
    except ValueError as error:
        raise InputError(f"{REGISTRY_VARIABLE}: {error}") from None


class Client:
    """Has the methods of `MlflowClient`, but repeats a call that fails in passing, and raises `StoreError`.

    A call that creates something must go through `create_once`.
    """

    def __init__(self, tracking_uri: str, registry_uri: str) -> None:
        self.is_registry_apart = registry_uri != tracking_uri
        self.plain = _patiently(lambda: open_client(tracking_uri), StoreError)
        self.tracking_uri = self.registry_uri = self.plain.tracking_uri
        if self.is_registry_apart:
            self.plain = _patiently(lambda: open_client(tracking_uri, registry_uri), RegistryError)
            self.registry_uri = registry_uri

    def __getattr__(self, method: str) -> Callable[..., Any]:
        call, kind = getattr(self.plain, method), _kind_of(method)
        return lambda *arguments: _patiently(functools.partial(call, *arguments), kind)

    def create_once(self, find: Callable[[Any], Any], method: str, *arguments: Any) -> Any:
        """A failed call may have taken effect, so `find` looks for its result before each try."""
        create = functools.partial(getattr(self.plain, method), *arguments)
        return _patiently(lambda: find(self.plain) or create(), _kind_of(method))

    def upload(self, run_id: str, folder: Path, name: str) -> None:
        self._relocate()
        with moving_weights():
            _patiently(
                lambda: self.plain.log_artifacts(run_id, str(folder), name), StoreError, is_transfer=True
            )

    def download(self, name: str, version: str, target: Path) -> Path:
        """Call it inside `as_default`."""
        from mlflow import artifacts

        call = functools.partial(
            artifacts.download_artifacts, f"models:/{name}/{version}", dst_path=str(target)
        )
        self._relocate()
        with moving_weights():
            try:
                return Path(_patiently(call, StoreError, is_transfer=True))
            except BaseException:
                abandon_thread_pools()
                raise

    def _relocate(self) -> None:
        """A command that sees the store under another path may have pointed it there since it was opened."""
        _patiently(lambda: tidy_database(self.tracking_uri), StoreError)

    @contextmanager
    def as_default(self) -> Iterator[None]:
        """Saving, loading and looking up a model take no client, and use the process's default stores."""
        import mlflow

        with environment({"MLFLOW_TRACKING_URI": self.tracking_uri, REGISTRY_VARIABLE: self.registry_uri}):
            mlflow.set_tracking_uri(self.tracking_uri)  # The user's code may have set another.
            mlflow.set_registry_uri(self.registry_uri)
            try:
                yield
            finally:
                mlflow.set_tracking_uri(None)  # type: ignore[arg-type]
                mlflow.set_registry_uri(None)  # type: ignore[arg-type]


def _kind_of(method: str) -> type[StoreError]:
    return RegistryError if "model" in method else StoreError


def _patiently(call: Callable[[], T], kind: type[StoreError], is_transfer: bool = False) -> T:
    try:
        return within(None if is_transfer else CALL_SECONDS, lambda: retried(call))
    except Exception as error:
        raise kind(*diagnosed(error).args) from error
