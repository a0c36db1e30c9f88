"""Keeps imports from starting CUDA, which does not survive a fork, and proves that they have not."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager

VISIBLE_DEVICES = "CUDA_VISIBLE_DEVICES"
_ASK_NVML = "PYTORCH_NVML_BASED_CUDA_CHECK"
_DRIVER = "libcuda.so.1"
_NOT_INITIALIZED = 3  # The driver answers every call with this until `cuInit`.

_obstacle: str | None = "the imports were not checked"


@contextmanager
def left_unstarted() -> Iterator[None]:
    """Lets `torch.cuda.is_available` ask NVML in the block. A job asks CUDA, which knows if it can work."""
    was_set = _ASK_NVML in os.environ
    os.environ.setdefault(_ASK_NVML, "1")
    try:
        yield
    finally:
        if not was_set:
            del os.environ[_ASK_NVML]


def check_imports() -> None:
    """Examines this process for its forks. In a fork, a started driver looks like one that is not."""
    global _obstacle
    _obstacle = _find_obstacle()


def obstacle() -> str | None:
    """Returns why this forked process must not use a GPU, or None if it may."""
    import torch

    return _obstacle or ("torch had started CUDA before the fork" if torch.cuda._is_in_bad_fork() else None)


def _find_obstacle() -> str | None:
    import torch

    accelerator = torch.accelerator.current_accelerator()  # It names the build's, and asks no driver.
    if torch.version.hip or (accelerator and accelerator.type != "cuda"):
        return "only NVIDIA's driver can be asked whether it has started"
    if torch.cuda._initialized or torch.cuda._cached_device_count is not None:
        return "an import has started CUDA in torch"
    if _has_driver_started():
        return "an import has started CUDA's driver"
    if torch.backends.cuda.is_built() and os.environ.get(VISIBLE_DEVICES, "0").strip()[:1] in ("", "-"):
        return f"{VISIBLE_DEVICES} hid every GPU from the imports, and libraries remember that"
    return None


def _has_driver_started() -> bool:
    """Asks the driver itself, since any library may have started it without torch."""
    try:
        driver = ctypes.CDLL(_DRIVER, mode=os.RTLD_NOLOAD)
    except (OSError, AttributeError):  # Nothing has loaded it, or this system has no such libraries.
        return False
    return driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _NOT_INITIALIZED
