"""Builds a trial whose steps wait as they would for a GPU, so that sharing can be measured without one.

The device is a file lock for each logical GPU, which one trial holds at a time. The rest of a step is a
sleep, as on a host with a core for each trial.
"""

import fcntl
import os
import time
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from benchmarks import trivial_trial

STEP_SECONDS = 0.1


class StandInDevice(TrainerCallback):
    def __init__(self, folder: str, busy: float) -> None:
        self._lock = Path(folder, f"gpu-{os.environ['CUDA_VISIBLE_DEVICES']}")
        self._busy = busy

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        time.sleep(STEP_SECONDS * (1 - self._busy))
        with self._lock.open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            time.sleep(STEP_SECONDS * self._busy)


def build(settings: Any) -> dict[str, Any]:
    built = trivial_trial.build(settings)
    device = StandInDevice(settings["model.locks"], settings["model.busy"])
    return built | {"train_dataset": built["train_dataset"] * settings["model.steps"], "callbacks": [device]}
