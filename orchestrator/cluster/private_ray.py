"""Every private name of Ray that the project uses."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

from ray._private import ray_constants, services
from ray._private.node import Node
from ray._private.state import state
from ray.air.execution._internal.actor_manager import RayActorManager
from ray.exceptions import ActorUnavailableError, RayActorError, RayError, RayTaskError
from ray.tune.experiment import Trial

MAX_NODES_OF_A_TYPE = 1024


def cluster_on_this_node() -> str | None:
    """The address of a cluster that `ray start` runs here. Another program's embedded Ray is not one."""
    address = services.find_bootstrap_address(None)
    return address if address and address in services.find_gcs_addresses() else None


@contextmanager
def starting_on_loopback() -> Iterator[None]:
    """Ray finds its address by a route to 8.8.8.8, and its dashboard asks the clouds' metadata servers."""
    os.environ[ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR] = "0"
    ray_constants.ENABLE_RAY_CLUSTER = False
    with mock.patch.object(Node, "start_api_server"):
        yield


def nodes_on_demand() -> list[dict[str, float]]:
    """Every node that the cluster's autoscaler may start."""
    config = state.get_cluster_config()
    groups = config.node_group_configs if config else []
    return [
        dict(group.resources)
        for group in groups
        for _ in range(group.max_count if 0 <= group.max_count < MAX_NODES_OF_A_TYPE else MAX_NODES_OF_A_TYPE)
    ]


def actor_of(trial: Any) -> Any:
    return trial.temporary_state.ray_actor


@contextmanager
def surviving_lost_workers(lost_to: dict[str, Exception]) -> Iterator[None]:
    """Tune ends the whole run on errors that it does not expect, such as a kill by the memory monitor.

    Each error is noted in `lost_to`, by its trial's id: the trial itself keeps only some kinds.
    """
    original, original_handler = RayActorManager._actor_task_failed, Trial.handle_error

    def handle_error(trial: Any, error: Any) -> None:
        lost_to[trial.trial_id] = error
        original_handler(trial, error)

    def task_failed(manager: Any, tracked_actor_task: Any, exception: Exception) -> None:
        if isinstance(exception, RayError) and not isinstance(exception, RayActorError | RayTaskError):
            exception = ActorUnavailableError(str(exception), None)
        original(manager, tracked_actor_task, exception)

    with (
        mock.patch.object(RayActorManager, "_actor_task_failed", task_failed),
        mock.patch.object(Trial, "handle_error", handle_error),
    ):
        yield
