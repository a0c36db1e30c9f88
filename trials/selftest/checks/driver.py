"""Checks the driver and the libraries, and finds the devices that the other checks use."""

import os
import platform
import shutil
import subprocess
from importlib.metadata import version
from typing import Any

import torch
from packaging.version import Version

from trials.selftest.results import Machine, Result
from trials.selftest.workloads import GB
from trials.worker.frozen.device import LOGICAL_GPUS

OLDEST = {"torch": "2.11", "transformers": "5.17"}
DRIVER_SECONDS = 30
_SIDE = 256


def check_driver(expects_gpu: bool) -> tuple[Result, Machine]:
    """Fails if torch cannot use a GPU that nvidia-smi lists, or that Ray does, as `expects_gpu` says."""
    versions = {name: version(name) for name in ("torch", "transformers", "accelerate")}
    libraries = ", ".join(f"{name} {each}" for name, each in versions.items())
    driver, driver_error = _ask_nvidia_smi()
    figures: dict[str, Any] = versions | {
        "python": platform.python_version(),
        "cuda": torch.version.cuda,
        "driver": driver,
    }
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    try:
        machine = _working_gpus()
    except (RuntimeError, AssertionError) as error:  # A build without CUDA asserts.
        machine, cause = Machine(), " ".join(str(error).split())[:300]
        is_expected = expects_gpu and os.environ.get(LOGICAL_GPUS) != "1"
        if is_expected or torch.cuda.device_count() or (driver and not is_hidden):
            advice = "Install a CUDA build of torch that suits this GPU and its driver (see nvidia-smi)"
            detail = f"there is a GPU, but torch {versions['torch']} cannot use it: {cause}"
            return Result("failed", detail, f"{advice}. The other checks ran on the CPU", figures), machine
    figures["gpus"] = len(machine.gpus)
    if old := [name for name in OLDEST if Version(versions[name]).release < Version(OLDEST[name]).release]:
        needed = " and ".join(f"{name} {OLDEST[name]} or later" for name in old)
        return Result("failed", libraries, f"Install {needed}", figures), machine
    if machine.gpus:
        found = f"{len(machine.gpus)} GPU, {machine.free_bytes / GB:.0f} GB free on the first"
        detail = f"{found}; driver {driver or 'unknown'}, CUDA {torch.version.cuda}; {libraries}"
        return Result("passed", detail, figures=figures | {"free_bytes": machine.free_bytes}), machine
    if driver_error and not is_hidden:
        advice = "Repair the driver, or reboot after an upgrade. With no GPU, set CUDA_VISIBLE_DEVICES=-1"
        return Result("failed", f"no GPU, and nvidia-smi says: {driver_error}", advice, figures), machine
    return Result("passed", f"no GPU; {libraries}", figures=figures), machine


def _ask_nvidia_smi() -> tuple[str | None, str]:
    """Returns the driver's version, or else the error. A machine without nvidia-smi has neither."""
    if shutil.which("nvidia-smi") is None:
        return None, ""
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        answer = subprocess.run(command, capture_output=True, text=True, timeout=DRIVER_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        return None, str(error)
    first = (answer.stdout + answer.stderr).strip().partition("\n")[0]
    return (None, first) if answer.returncode else (first or None, "")


def _working_gpus() -> Machine:
    cuda: Any = torch.cuda
    cuda.init()  # Unlike `is_available`, it raises the driver's own message.
    count, free = cuda.device_count(), cuda.mem_get_info(0)[0]
    for index in range(count):
        _multiply_on(f"cuda:{index}")  # A build that lacks this architecture fails only at a kernel.
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = listed.split(",")[:count] if listed else map(str, range(count))
    return Machine(
        tuple(gpus), cuda.get_device_name(0), free, cuda.is_bf16_supported(including_emulation=False)
    )


def _multiply_on(device: str) -> None:
    square = torch.randint(4, (_SIDE, _SIDE)).float()  # Sums of small integers are exact in any order.
    there = square.to(device)
    if not torch.equal((there @ there).cpu(), square @ square):
        raise RuntimeError(f"a matrix product on {device} differs from the CPU's")
