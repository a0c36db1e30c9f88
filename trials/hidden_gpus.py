"""Hides a node's GPUs from a job that was given none. Ray leaves them visible to such a job."""

import os
import re
import sys

HIDING = {
    "CUDA_VISIBLE_DEVICES": "",
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # torch then goes by that variable, and leaves the driver alone.
    "HIP_VISIBLE_DEVICES": "-1",
    "ZE_AFFINITY_MASK": "",
    "ONEAPI_DEVICE_SELECTOR": "!*:gpu",
}
_ASKS_ABOUT_A_GPU = re.compile(r"is_.*(cuda|xpu|gpu|tf32|flash)")


def hide_gpus() -> None:
    """Changes this process for good. It works after the imports too, so a job can still be forked."""
    os.environ.update(HIDING)
    if checks := sys.modules.get("transformers.utils.import_utils"):  # They remember what the imports saw.
        for name, check in list(vars(checks).items()):
            if _ASKS_ABOUT_A_GPU.match(name) and hasattr(check, "cache_clear"):
                check.cache_clear()
