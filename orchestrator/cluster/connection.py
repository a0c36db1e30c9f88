"""Attaches to a Ray cluster, or else starts Ray on loopback."""

import gc
import json
import logging
import os
import socket
from collections.abc import Collection, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

import trials
from orchestrator.cluster import private_ray
from orchestrator.cluster.embedded.node import EmbeddedNode
from orchestrator.cluster.embedded.private_node import cluster_on_this_node
from orchestrator.cluster.resources import Node
from orchestrator.own_packages import safe_working_folder
from trials.errors import SettingError
from trials.worker import node_checks

CONNECT_SECONDS = 3
ANSWER_SECONDS = 2  # The sweep waits meanwhile. A later answer counts from then on.


@dataclass(frozen=True)
class Cluster:
    address: str | None  # None when embedded
    on_demand: list[Node]  # what an autoscaler may add
    _gpu_questions: dict[str, Any] = field(default_factory=dict)  # by the node's id

    def nodes(self) -> dict[str, Node]:
        return {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}

    def gpu_kinds(self, node_ids: Collection[str]) -> set[str] | None:
        """Returns the kinds of GPU on these nodes, or None until all have told. Each is asked once."""
        questions, task = self._gpu_questions, ray.remote(num_cpus=0, max_retries=0)(node_checks.gpu_kinds)
        new = [each for each in node_ids if each not in questions]
        for each in new:
            on_it = NodeAffinitySchedulingStrategy(each, soft=False)
            questions[each] = task.options(scheduling_strategy=on_it).remote()
        try:
            answers = ray.get([questions[each] for each in node_ids], timeout=ANSWER_SECONDS if new else 0.01)
        except ray.exceptions.RayError:
            return None
        return None if None in answers else set().union(*answers)


@contextmanager
def connected(
    address: str | None,
    job: str = "the sweep",
    opt_out: str = "unset ray.address and RAY_ADDRESS",
    node: EmbeddedNode | None = None,
) -> Iterator[Cluster]:
    """Connects to Ray for the block. Errors name the `job`, and `opt_out` as the way to run locally.

    `node` is an embedded Ray that was started ahead.
    """
    from_environment = os.environ.pop("RAY_ADDRESS", None)  # Ray would prefer it to the config.
    embedded = node.address() if node and (address or from_environment or "local") == "local" else None
    address = "local" if embedded else address or from_environment or cluster_on_this_node() or "local"
    quiet: dict[str, Any] = {"logging_level": logging.WARNING, "log_to_driver": False}
    with ExitStack() as stack:
        if from_environment:  # `retrain` connects several times.
            stack.callback(os.environ.update, RAY_ADDRESS=from_environment)
        if address == "local" and not embedded:
            embedded = stack.enter_context(closing(EmbeddedNode())).address()
        stack.callback(_disconnect)
        stack.enter_context(private_ray.keeping_signal_handlers())
        stack.enter_context(private_ray.masking_the_command())
        if embedded:
            with safe_working_folder():
                ray.init(embedded, **quiet)
            stack.enter_context(private_ray.using_started_workers())
            yield Cluster(None, [])
        else:
            _attach(address, quiet, job, opt_out)
            yield Cluster(address, list(private_ray.nodes_on_demand()))


def _disconnect() -> None:
    """Ray ends the process if another thread's garbage collection frees an object reference meanwhile."""
    gc.disable()
    try:
        ray.shutdown()
    finally:
        gc.enable()


def job_environment() -> dict[str, Any]:
    """Returns the runtime environment of the `ray job submit` that runs this process, if one does."""
    return json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")).get("runtime_env") or {}


def _attach(address: str, options: dict[str, Any], job: str, opt_out: str) -> None:
    if "://" in address:
        raise SettingError(
            "ray.address",
            f"{address} is a Ray Client or dashboard address. Run {job} on the head node with the "
            "cluster's host:port, or send it there with `ray job submit`",
        )
    # The workers then run the same release as the head node, and need only its dependencies.
    package = str(Path(trials.__file__).parent)
    runtime_env = {} if job_environment().get("py_modules") else {"py_modules": [package]}
    try:
        if address != "auto":  # Ray would keep trying a dead address for minutes.
            place = urlsplit(f"//{address}")
            socket.create_connection((place.hostname, place.port or 0), CONNECT_SECONDS).close()
        with safe_working_folder():
            ray.init(address, runtime_env=runtime_env, **options)
    except ray.exceptions.AuthenticationError as error:
        raise SettingError(
            "ray.address",
            f"the cluster at {address} refused the token. Put its token in RAY_AUTH_TOKEN, "
            "or the token file's path in RAY_AUTH_TOKEN_PATH",
        ) from error
    except (OSError, ValueError, RuntimeError) as error:
        raise SettingError(
            "ray.address",
            f"cannot attach to a Ray cluster at {address} ({' '.join(str(error).split())[:300]}). "
            f"Start it, or {opt_out} to run on this machine alone",
        ) from error
