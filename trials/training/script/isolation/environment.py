"""Guards the environment variables that a trial depends on. It imports no torch, for the head node."""

import json
import os
from collections.abc import Callable
from typing import Any

from trials.spec import TrialSpec
from trials.tasks import is_script
from trials.training.script.isolation.patches import Patches

_OF_THE_DEVICE = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
_NO_TRACKERS = {
    "WANDB_MODE": "disabled",
    "SWANLAB_MODE": "disabled",
    "NEPTUNE_MODE": "debug",
    "COMET_START_ONLINE": "0",
    "CLEARML_OFFLINE_MODE": "1",
}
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


def hold_variables(patches: Patches, notify: Callable[[str], None]) -> None:
    """Turns other trackers off and keeps the trial on its device, until the patches are closed."""
    patches.callback(_restore, dict(os.environ))
    os.environ.update(_NO_TRACKERS)

    def change(original: Callable[..., None], environment: Any, name: Any, *value: Any) -> None:
        if name in _OF_THE_DEVICE:
            if (os.environ.get(name),) != value:
                notify(f"the script's {name} is ignored, because the sweep chooses each trial's device")
            if value and name == _OF_THE_DEVICE[0] and name not in os.environ:
                original(environment, name, "")  # The trial has no GPU, and the script may read it back.
        elif name not in _NO_TRACKERS:
            original(environment, name, *value)

    for method in ("__setitem__", "__delitem__"):
        patches.wrap(type(os.environ), method, change)


def _restore(before: dict[str, str]) -> None:
    for name in os.environ.keys() - before.keys():
        del os.environ[name]
    os.environ.update(before)
