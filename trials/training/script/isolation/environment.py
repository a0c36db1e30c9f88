"""Guards the environment variables that a trial depends on. It imports no torch, for the head node."""

import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trials.spec import TrialSpec
from trials.tasks import is_script
from trials.training.script.isolation.patches import Patches
from trials.training.script.isolation.private_callers import caller

_OF_THE_DEVICE = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
_NO_TRACKERS = {
    "WANDB_MODE": "disabled",
    "SWANLAB_MODE": "disabled",
    "NEPTUNE_MODE": "debug",
    "COMET_START_ONLINE": "0",
    "CLEARML_OFFLINE_MODE": "1",
}
_HELD = dict.fromkeys(_OF_THE_DEVICE, "chooses each trial's device")
_HELD |= dict.fromkeys(_NO_TRACKERS, "records each trial")
_READ_AT_IMPORT = re.compile(
    r"HF_(HOME|ENDPOINT|\w+_CACHE|\w+_OFFLINE)|TRANSFORMERS_OFFLINE|(OMP|MKL)_NUM_THREADS"
)
_LIBRARY_PREFIXES = (
    *("HF_", "HUGGINGFACE_", "HUGGING_FACE_", "TRANSFORMERS_", "DATASETS_", "TOKENIZERS_", "ACCELERATE_"),
    *("TORCH_", "PYTORCH_", "TORCHINDUCTOR_", "TORCHDYNAMO_", "TRITON_", "ATEN_", "SAFETENSORS_", "BNB_"),
    *("CUDA_", "CUBLAS_", "CUDNN_", "NVIDIA_", "NCCL_", "GLOO_"),
    *("OMP_", "MKL_", "KMP_", "OPENBLAS_", "ONEDNN_", "DNNL_", "RAYON_"),
)


def is_read_by_libraries(name: str) -> bool:
    """Returns whether a library may read the variable as it is imported, or natively, and so unseen."""
    return name.startswith(_LIBRARY_PREFIXES) and name not in _OF_THE_DEVICE


def library_variables(spec: TrialSpec) -> dict[str, str]:
    """Returns the part of `script.env` that a job's process must have before its imports."""
    given = (spec.settings.get("script.env") if is_script(spec.task) else None) or {}
    return {
        name: value if isinstance(value, str) else json.dumps(value)
        for name, value in given.items()
        if is_read_by_libraries(name) and value is not None
    }


def hold_variables(patches: Patches, scripts: Path, notify: Callable[[str], None]) -> None:
    """Turns other trackers off and keeps the trial on its device. The user's code lies under `scripts`."""
    patches.callback(_restore, dict(os.environ))
    os.environ.update(_NO_TRACKERS, PWD=str(Path.cwd()))

    def change(original: Callable[..., None], environment: Any, name: Any, *value: Any) -> None:
        if name not in _HELD and not _READ_AT_IMPORT.fullmatch(str(name)):
            original(environment, name, *value)
        elif (os.environ.get(name),) == value:
            return
        elif name in _HELD:
            notify(f"the script's {name} is ignored, because the sweep {_HELD[name]}")
            if value and name == _OF_THE_DEVICE[0] and name not in os.environ:
                original(environment, name, "")  # The trial has no GPU, and the script may read it back.
        else:
            if caller().co_filename.startswith(f"{scripts}/"):
                notify(f"the script sets {name} after the libraries have read it. Set script.env.{name} too")
            original(environment, name, *value)

    def clear(_: Any, environment: Any) -> None:
        """Replaces the usual loop, which ends only when nothing is left. `datasets` calls it."""
        for name in list(environment):
            if os.fsdecode(name) not in _HELD:
                del environment[name]

    patches.wrap(type(os.environ), "clear", clear)
    for method in ("__setitem__", "__delitem__"):
        patches.wrap(type(os.environ), method, change)


def _restore(before: dict[str, str]) -> None:
    for name in os.environ.keys() - before.keys():
        del os.environ[name]
    os.environ.update(before)
