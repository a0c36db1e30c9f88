"""Starts the processes that a sweep needs, so that they get ready while the driver imports and checks."""

import math
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress

from orchestrator.cluster.embedded.node import EmbeddedNode
from orchestrator.config.loader import ConfigSource, load_config, peek
from orchestrator.tracking.connection import set_environment
from orchestrator.tracking.store import Store
from orchestrator.tracking.store_process import StoreProcess
from trials.errors import InputError
from trials.worker import fork_server

MAX_FIRST_WORKERS = 4  # Ray starts more as trials ask for them.
_ADDRESS, _CPUS, _LIMITS = "ray.address", "resources.cpus", ("search.max_trials", "resources.max_concurrent")


class Services(ExitStack):
    """Ends each process at the block's end. Whatever is not started here starts when it is first needed."""

    def __init__(self) -> None:
        super().__init__()
        self.ray_node: EmbeddedNode | None = None
        self._mlflow: StoreProcess | None = None
        self._fork_server = fork_server.new_address()

    def start(self, config: ConfigSource, overrides: Sequence[str]) -> None:
        """Starts MLflow and embedded Ray. Call it before the config is loaded, which imports transformers."""
        set_environment()
        try:
            written = peek(config, overrides, (_ADDRESS, _CPUS, *_LIMITS))
            uri = load_config(config, overrides, locations_only=True).config.mlflow.tracking_uri
        except InputError:  # Loading the whole config reports it, with any other errors.
            return
        if sys.platform == "linux":
            self._mlflow = self.enter_context(closing(StoreProcess(uri)))
        self.start_ray(
            written.get(_ADDRESS), first_workers(written), {fork_server.ADDRESS: self._fork_server}
        )

    def start_ray(
        self, address: str | None, workers: int = 1, environment: Mapping[str, str] | None = None
    ) -> None:
        """Starts embedded Ray, unless it runs already or the address names a cluster."""
        address = address or os.environ.get("RAY_ADDRESS")
        if self.ray_node is None and (not address or address == "local"):
            node = EmbeddedNode(workers, gives_way=not address, environment=environment)
            self.ray_node = self.enter_context(closing(node))

    def start_fork_server(self) -> None:
        self.enter_context(fork_server.opened(self._fork_server))

    def store(self, uri: str) -> Store:
        return self._mlflow.store() if self._mlflow and self._mlflow.uri == uri else Store(uri)


@contextmanager
def started(config: ConfigSource, overrides: Sequence[str]) -> Iterator[Services]:
    with Services() as services:
        services.start(config, overrides)
        yield services


def first_workers(written: Mapping[str, str]) -> int:
    """Estimates how many trials start at once. Each worker costs a second of CPU, used or not."""
    limits: list[float] = [MAX_FIRST_WORKERS]
    with suppress(ValueError, ZeroDivisionError):
        limits.append((os.cpu_count() or 1) / float(written.get(_CPUS, 1)))
        limits += [float(written[key]) for key in _LIMITS if key in written]
    return math.floor(max(1, min(limits)))
