"""Defines the Ray actor that keeps a GPU for a sweep whose trials share it."""

import os
import threading

import ray

NODE_ID_LABEL = "ray.io/node-id"
# Ray selects a GPU through a variable whose name ends like this, whoever makes the GPU.
_SELECTORS = ("_VISIBLE_DEVICES", "_DEVICE_SELECTOR")


class GpuHolder:
    def locate(self) -> tuple[str, str, dict[str, str]]:
        """Returns the node's id, the GPU's id there, and the variables that select that GPU."""
        environment = {name: value for name, value in os.environ.items() if name.endswith(_SELECTORS)}
        return ray.get_runtime_context().get_node_id(), str(ray.get_gpu_ids()[0]), environment

    def hold(self) -> None:
        """Never returns, so the call ends only if the actor or its node is lost."""
        threading.Event().wait()
