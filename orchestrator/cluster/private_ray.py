"""Holds every private name of Ray that the project uses."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import ray
from ray._private import ray_constants, utils
from ray._private.state import state
from ray.air.execution._internal.actor_manager import RayActorManager
from ray.exceptions import ActorUnavailableError, RayActorError, RayError, RayTaskError
from ray.tune.execution.class_cache import _ActorClassCache
from ray.tune.experiment import Trial

from orchestrator.config.uris import redact_text
from trials.batching.patching import replaced

MAX_NODES_OF_A_TYPE = 1024


@contextmanager
def using_started_workers() -> Iterator[None]:
    """Lets Tune's actors take the workers that embedded Ray has started ahead.

    Tune asks for a runtime environment, which takes a new worker, only to pass on variables that these have.
    """
    plain = functools.cache(ray.remote)
    with replaced(_ActorClassCache, "get", lambda cache, trainable: plain(trainable)):
        yield


def masking_the_command() -> AbstractContextManager[Any]:
    """Masks this process's command line, which Ray keeps in its record of the job."""
    command = redact_text(utils.get_entrypoint_name())
    return replaced(utils, "get_entrypoint_name", lambda: command)


@contextmanager
def keeping_signal_handlers() -> Iterator[None]:
    """Keeps SIGTERM from Ray, which would exit at once on it, and reset it to the default as it leaves."""
    with (
        replaced(utils, "set_sigterm_handler", lambda handler: None),
        replaced(ray_constants, "RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True),
    ):
        yield


def nodes_on_demand() -> list[dict[str, float]]:
    """Returns every node that the cluster's autoscaler may start."""
    config = state.get_cluster_config()
    groups = config.node_group_configs if config else []
    return [
        dict(group.resources)
        for group in groups
        for _ in range(group.max_count if 0 <= group.max_count < MAX_NODES_OF_A_TYPE else MAX_NODES_OF_A_TYPE)
    ]


def actor_of(trial: Any) -> Any:
    return trial.temporary_state.ray_actor


def keep_actor(tune_controller: Any, trial: Any) -> Callable[[], None]:
    """Keeps a stopping trial's actor for reuse until the returned function is called.

    Tune keeps one only while other trials have the same resources, which include the node if one is named.
    """
    cache, resources = tune_controller._tune_controller._actor_cache, trial.placement_group_factory
    cache.increase_max(resources)
    return functools.partial(cache.decrease_max, resources)


@contextmanager
def surviving_lost_workers(lost_to: dict[str, Exception]) -> Iterator[None]:
    """Keeps Tune from ending the run on an error it does not expect, such as a kill by the memory monitor.

    Each error goes into `lost_to` under its trial's id, because Tune's trial keeps only some kinds.
    """
    original, original_handler = RayActorManager._actor_task_failed, Trial.handle_error

    def handle_error(trial: Any, error: Any) -> None:
        lost_to.setdefault(trial.trial_id, error)
        original_handler(trial, error)

    def task_failed(manager: Any, tracked_actor_task: Any, exception: Exception) -> None:
        if isinstance(exception, RayError) and not isinstance(exception, RayActorError | RayTaskError):
            exception = ActorUnavailableError(str(exception), None)
        original(manager, tracked_actor_task, exception)

    with (
        replaced(RayActorManager, "_actor_task_failed", task_failed),
        replaced(Trial, "handle_error", handle_error),
    ):
        yield
