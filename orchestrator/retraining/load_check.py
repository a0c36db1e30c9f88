"""Loads a registered version on a worker, since a large model outgrows the head node's memory.

It is no job of a sweep's session, which needs the data and the storage. `rollback` has neither.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from orchestrator.cluster.embedded.node import cluster_address
from orchestrator.cluster.resources import Node, resolve_tiers
from orchestrator.config.loader import peek
from orchestrator.config.schema.sections import RecoveryConfig, ResourcesConfig
from orchestrator.tracking.connection import QUIET_ENVIRONMENT
from orchestrator.tracking.models.packaging import WEIGHTS, DoesNotLoad, model_loader, smoke_test
from orchestrator.tracking.models.registry import Version
from trials.prediction.package_check import PackageChecker

PIECE_BYTES = 16 * 2**20
CLEAN_UP_SECONDS = 3


class CannotCheck(Exception):
    """Says that no worker gave a verdict, which tells nothing about the model."""


def worker_resources(resources: ResourcesConfig, tier: int) -> dict[str, float]:
    """Returns what a trial of this tier asks of a cluster with GPUs. A version keeps it, for `rollback`."""
    return resolve_tiers(resources, None, [{"GPU": 1}])[tier].bundle


def request_for(wanted: dict[str, float] | None, nodes: Sequence[Node]) -> dict[str, float]:
    """Returns the most of what was wanted that a node has. A head node that runs no trials has no CPU."""
    plain = {name: amount for name, amount in (wanted or {}).items() if name in ("CPU", "GPU")}
    for request in filter(None, (wanted, plain, {"CPU": plain.get("CPU", 1)})):
        if any(all(node.get(name, 0) >= amount for name, amount in request.items()) for node in nodes):
            return request
    return {"CPU": 1}


@dataclass(frozen=True)
class LoadCheck:
    address: str | None = None
    recovery: RecoveryConfig = field(default_factory=RecoveryConfig)

    @classmethod
    def of_config(cls, config: Path, overrides: Sequence[str]) -> "LoadCheck":
        """Reads only the keys that it needs, so that a mistake in another keeps nobody from rolling back."""
        written = peek(config, overrides, ("ray.address", "recovery.stall_seconds"))
        limits = {}
        with suppress(KeyError, ValueError):
            limits["stall_seconds"] = abs(float(written["recovery.stall_seconds"]))
        return cls(written.get("ray.address"), RecoveryConfig().model_copy(update=limits))

    def __call__(self, folder: Path, version: Version) -> None:
        """Raises DoesNotLoad or CannotCheck."""
        if cluster_address(self.address) is None:  # This machine is the only worker.
            smoke_test(folder)
        elif problem := self._on_the_cluster(folder, version.value("resources")):
            raise DoesNotLoad(problem)

    def _on_the_cluster(self, folder: Path, wanted: dict[str, float] | None) -> str | None:
        from ray.exceptions import RayError

        from orchestrator.cluster.connection import connected

        with connected(self.address, "the command", "pass --set ray.address=local") as cluster:
            for _ in range(self.recovery.max_restarts + 1):
                request = request_for(wanted, [*cluster.nodes().values(), *cluster.on_demand])
                try:
                    return self._on_a_worker(folder, request)
                except TimeoutError:
                    seconds = self.recovery.stall_seconds
                    raise CannotCheck(f"no worker was free, or it hung, for {seconds:g} seconds") from None
                except RayError as error:
                    cause = " ".join(str(getattr(error, "cause", None) or error).split())[:300]
        raise CannotCheck(f"its worker failed: {cause}")

    def _on_a_worker(self, folder: Path, request: dict[str, float]) -> str | None:
        import ray

        hidden = {} if "GPU" in request else {"CUDA_VISIBLE_DEVICES": ""}  # Ray would leave them visible.
        checker: Any = ray.remote(PackageChecker).options(
            num_cpus=request["CPU"],
            num_gpus=request.get("GPU", 0),
            resources={name: amount for name, amount in request.items() if name not in ("CPU", "GPU")},
            runtime_env={"env_vars": QUIET_ENVIRONMENT | hidden},
            max_concurrency=2,  # One that hangs can still remove its files.
        )
        checker, seconds = checker.remote(), self.recovery.stall_seconds or None
        try:
            for name, piece in _pieces(folder):
                # Unlike ray.get, a future lets a signal's handler raise.
                checker.append.remote(name, piece).future().result(seconds)
            return checker.check.remote(model_loader(), WEIGHTS).future().result(seconds)
        finally:
            with suppress(Exception):
                checker.remove_files.remote().future().result(CLEAN_UP_SECONDS)
            ray.kill(checker)


def _pieces(folder: Path) -> Iterator[tuple[str, bytes]]:
    for path in filter(Path.is_file, sorted(folder.rglob("*"))):
        name = path.relative_to(folder).as_posix()
        with path.open("rb") as file:
            yield name, file.read(PIECE_BYTES)
            while piece := file.read(PIECE_BYTES):
                yield name, piece
