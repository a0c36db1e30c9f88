"""Keeps a job that was given a GPU from running on the CPU."""

import os
import platform

import torch

from trials.records import Ended

# A node sets this if its GPUs exist only for Ray's scheduling, as in a test of a cluster.
LOGICAL_GPUS = "TRIALS_LOGICAL_GPUS"


def gpu_failure(gpus: float, trainer_device: str | None = None) -> Ended | None:
    """Checks that torch can use the GPU, and once the Trainer is built, that it has chosen to."""
    if not gpus or os.environ.get(LOGICAL_GPUS) == "1":
        return None
    if not torch.accelerator.is_available():
        cause, advice = _why_unavailable()
    elif trainer_device == "cpu":
        cause, advice = "its Trainer has chosen the CPU", "Unset ACCELERATE_USE_CPU on that node"
    else:
        return None
    cause = f"a trial was given a GPU on the node {platform.node()}, but {cause}"
    return Ended("failed", cause, "setup", f"{advice}, or set resources.gpus: 0 to train on the CPU")


def _why_unavailable() -> tuple[str, str]:
    if not torch.backends.cuda.is_built():
        return f"torch {torch.__version__} is built without CUDA", "Install a CUDA build of torch there"
    cause = "torch finds none"
    try:
        torch.cuda.init()  # Unlike `is_available`, it raises the driver's own message.
    except RuntimeError as error:
        cause = f"torch {torch.__version__} cannot use it: {' '.join(str(error).split()).rstrip('.')}"
    return cause, "Check the driver with nvidia-smi"
