"""Spreads chunks of rows over a cluster's devices through Ray Data. Its nodes need no shared storage."""

import pickle
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import ray

from orchestrator.cluster.connection import connected
from orchestrator.cluster.resources import Node
from trials.errors import InputError, SettingError
from trials.prediction.model_info import model_files
from trials.prediction.workers import Predicted, RemotePredictor, WorkerSpec

PART_BYTES = 16 * 2**20


class ClusterFailed(Exception):
    """The workers stopped for a reason other than the input."""


@contextmanager
def attached(address: str) -> Iterator["Devices"]:
    try:
        with connected(address, job="predict", opt_out="give --ray-address local") as cluster:
            yield Devices([*cluster.nodes().values(), *cluster.on_demand], address)
    except SettingError as error:
        if error.key != "ray.address":
            raise
        raise InputError(f"--ray-address: {error.problem}") from error


class Devices:
    """Predicts on the cluster's GPUs, or its CPUs if it has none."""

    def __init__(self, nodes: list[Node], address: str) -> None:
        usable = [node for node in nodes if node.get("CPU", 0) >= 1]
        if not usable:
            raise InputError(
                f"--ray-address: no node of the cluster at {address} offers a CPU. "
                "Add a worker node, or give --ray-address local"
            )
        self.kind = "GPU" if any(node.get("GPU", 0) >= 1 for node in usable) else "CPU"
        self.count = sum(int(min(node.get(self.kind, 0), node["CPU"])) for node in usable)

    def predict(self, spec: WorkerSpec, chunks: Iterable[list[dict[str, Any]]]) -> Iterator[Predicted]:
        """Yields in order. Rows and weights wait in the object store, which spills to disk when full."""
        import ray.data

        context = ray.data.DataContext.get_current()
        context.execution_options.preserve_order = True
        context.enable_progress_bars = False
        blocks: list[Any] = [ray.put(pa.table({"rows": [pickle.dumps(chunk)]})) for chunk in chunks]
        workers = min(self.count, len(blocks))
        try:
            answers = ray.data.from_arrow_refs(blocks).map_batches(
                RemotePredictor,
                fn_constructor_args=(spec, list(_file_parts(spec.folder))),
                batch_size=1,
                compute=ray.data.ActorPoolStrategy(min_size=1, initial_size=workers, max_size=workers),
                num_cpus=1,
                num_gpus=1 if self.kind == "GPU" else 0,
            )
            for row in answers.iter_rows():
                if isinstance(answer := pickle.loads(row["answer"]), InputError):
                    raise answer
                yield answer
        except ray.exceptions.RayError as error:
            last_line = str(error).strip().rpartition("\n")[2]
            raise ClusterFailed(f"The cluster's workers failed: {last_line}") from error


def _file_parts(folder: Path) -> Iterator[tuple[str, Any]]:
    for path in model_files(folder):
        with path.open("rb") as file:
            while part := file.read(PART_BYTES):
                yield path.name, ray.put(part)
