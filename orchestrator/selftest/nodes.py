"""Runs the suite on each node of a cluster that would run trials."""

import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from orchestrator.cluster.connection import Cluster
from trials.selftest.results import Result, Row
from trials.selftest.suite import run_on_node

NODE = "node"
START_SECONDS = 120
AUTOSCALING_SECONDS = 600
# Each check has its own limit on the node. This one is for a node that has frozen.
SILENT_SECONDS = 1200
ANSWER_SECONDS = 30
CLEAN_UP_SECONDS = 10


@dataclass(frozen=True)
class Worker:
    host: str
    gpus: int
    node_id: str | None = None  # None stands for one that the autoscaler is to start.

    def options(self) -> dict[str, Any]:
        place = NodeAffinitySchedulingStrategy(self.node_id, soft=False) if self.node_id else "DEFAULT"
        return {"num_cpus": 0 if self.node_id else 1, "scheduling_strategy": place, "max_retries": 0}


def workers_of(cluster: Cluster) -> list[Worker]:
    """Returns the nodes with GPUs, or if the cluster can have none, those with CPUs."""
    alive = [node for node in ray.nodes() if node["Alive"]]
    possible = [*(node["Resources"] for node in alive), *cluster.on_demand]
    needed = "GPU" if any(each.get("GPU") for each in possible) else "CPU"
    hosts, workers = Counter(node["NodeManagerHostname"] for node in alive), []
    for node in alive:
        if node["Resources"].get(needed):
            host, node_id = node["NodeManagerHostname"], node["NodeID"]
            name = host if hosts[host] == 1 else f"{host}/{node_id[:6]}"
            workers.append(Worker(name, int(node["Resources"].get("GPU", 0)), node_id))
    return sorted(workers, key=lambda each: each.host) or [Worker("a new node", int(needed == "GPU"))]


def rows_of(workers: list[Worker]) -> Iterator[Row]:
    """Yields the rows of all nodes as they come. Each node's GPUs are reserved, to keep other jobs off."""
    task, began = ray.remote(run_on_node), time.monotonic()
    running: dict[Any, Worker] = {
        task.options(num_gpus=each.gpus, **each.options()).remote(each.gpus > 0, each.host): each
        for each in workers
    }
    deadlines = {each: began + (START_SECONDS if each.node_id else AUTOSCALING_SECONDS) for each in workers}
    started: set[Worker] = set()
    try:
        while running:
            ready = ray.wait(list(running), timeout=1)[0]
            for stream, worker in list(running.items()):
                failure = None
                if stream in ready:
                    started.add(worker)
                    deadlines[worker] = time.monotonic() + SILENT_SECONDS
                    try:
                        yield from filter(None, [ray.get(next(stream))])
                    except StopIteration:
                        del running[stream]
                    except RayError as error:
                        failure = _lost(error)
                elif time.monotonic() > deadlines[worker]:
                    failure = _FROZEN if worker in started else _BUSY
                if failure is not None:
                    ray.cancel(stream)
                    del running[stream]
                    yield Row(NODE, worker.host, "-", time.monotonic() - began, failure)
    finally:
        for stream in running:
            ray.cancel(stream)
        if ends := [stream.completed() for stream in running]:
            ray.wait(ends, num_returns=len(ends), timeout=CLEAN_UP_SECONDS)


def all_see(workers: list[Worker], folder: Path) -> bool:
    task: Any = ray.remote(lambda path: path.is_dir())
    asked = [
        task.options(num_gpus=0 if each.node_id else each.gpus, **each.options()).remote(folder)
        for each in workers
    ]
    try:
        return all(ray.get(asked, timeout=ANSWER_SECONDS))
    except RayError:
        return False


def _lost(error: RayError) -> Result:
    lines = str(error).strip().splitlines() or [type(error).__name__]
    advice = "Check with `ray status` that it is alive, and install this project's dependencies there"
    return Result("failed", f"the checks were cut short: {lines[-1][:300]}", advice)


_BUSY = Result(
    "failed",
    "Ray could not start the checks there in time",
    "They reserve all of the node's GPUs. Try again when `ray status` shows them free",
)
_FROZEN = Result("failed", "the node has stopped answering", "Look at its system log, and restart Ray there")
