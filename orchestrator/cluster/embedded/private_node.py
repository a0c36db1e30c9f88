"""Runs a Ray node on loopback, without the services that a sweep does not use, until its input closes.

It is run as a script, and imports nothing of this project. It prints the node's address.
"""

import gc
import logging
import os
import sys
from typing import Any

# Only small records pass through the object store, of which Ray would reserve 30% of the RAM.
OBJECT_STORE_BYTES = 100 * 2**20
# The raylet insists on a dashboard agent, whose ports it would wait for. This one only waits for its end.
_NO_DASHBOARD_AGENT = [
    "--dashboard_agent_command=sh -c cat",
    "--dashboard_agent_listen_port=-1",
    "--metrics-agent-port=-1",
    "--metrics_export_port=-1",
]
# The dashboard would ask the clouds' metadata servers. Nothing reads the other two's output.
UNUSED_SERVICES = ("start_api_server", "start_monitor", "start_log_monitor")
_PRELOADED = ["ray.tune", "ray.dag"]  # A worker imports the second when it becomes an actor.


def cluster_on_this_node() -> str | None:
    """Returns the address of a cluster that `ray start` runs here, but not of another embedded Ray."""
    from ray._private import services

    address = services.find_bootstrap_address(None)
    return address if address and address in services.find_gcs_addresses() else None


def keep_to_loopback() -> None:
    """Keeps Ray from probing 8.8.8.8 for its address."""
    from ray._private import ray_constants

    os.environ[ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR] = "0"
    ray_constants.ENABLE_RAY_CLUSTER = False


def _start(first_workers: int) -> str:
    import ray
    from ray._private import node, ray_constants, services, utils

    start_process = services.start_ray_process

    def start_lean_process(command: list[str], process_type: str, **options: Any) -> Any:
        if process_type == ray_constants.PROCESS_TYPE_RAYLET:  # The last value of an option counts.
            command = [*command, *_NO_DASHBOARD_AGENT, f"--num_prestart_python_workers={first_workers}"]
        return start_process(command, process_type, **options)

    keep_to_loopback()
    for name in UNUSED_SERVICES:
        setattr(node.Node, name, lambda *args, **kwargs: None)
    services.start_ray_process = start_lean_process  # type: ignore[assignment]
    utils.get_dashboard_dependency_error = lambda: None  # It imports all that the dashboard needs.
    context: Any = ray.init(
        "local",
        include_dashboard=False,
        object_store_memory=OBJECT_STORE_BYTES,
        logging_level=logging.WARNING,
        log_to_driver=False,
        _system_config={"preload_python_modules": _PRELOADED, "enable_metrics_collection": False},
    )
    return context.address_info["gcs_address"]


def main(first_workers: int, gives_way: bool) -> None:
    gc.disable()  # It only imports and waits.
    with os.fdopen(os.dup(1), "w") as answer:
        os.dup2(2, 1)
        if gives_way and cluster_on_this_node():
            return
        print(_start(first_workers), file=answer)
    sys.stdin.read()  # Ray is shut down at the exit.


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2] == "True")
