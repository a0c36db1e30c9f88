"""Keeps a trial's logs, so that the winner's script finds them after a `train()` that trained nothing."""

import json
import math
import os
import shutil
import statistics
from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers import TrainerCallback
from transformers.trainer_utils import TrainOutput

from trials.batching.private_transformers import checkpoint_folder
from trials.masking.files import mask_text_file
from trials.snapshot import with_original_paths
from trials.spec import LOG_HISTORY, TrialSpec
from trials.storage import write_atomically

_TOTALS = ("train_runtime", "train_samples_per_second", "train_steps_per_second", "total_flos", "train_loss")


class LogHistory(TrainerCallback):
    def __init__(self, spec: TrialSpec) -> None:
        self._spec = spec

    def on_evaluate(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        file = Path(self._spec.directory, LOG_HISTORY)
        with suppress(OSError):  # The model's own write reports a full disk.
            write_atomically(file, json.dumps({"format": 1, "logs": state.log_history}, default=repr))
            mask_text_file(file)
            self._spec.storage.send(file)

    on_train_end = on_evaluate


def restore(trainer: Any, spec: TrialSpec) -> TrainOutput:
    """Returns what `train` did. A trial that was stopped early has no totals, so its speeds are NaN."""
    file, state = Path(spec.directory, LOG_HISTORY), trainer.state
    if spec.storage.receive(file):
        state.log_history = json.loads(file.read_text())["logs"]
    losses = [each["loss"] for each in state.log_history if "loss" in each]
    totals = dict.fromkeys(_TOTALS, math.nan) | {"total_flos": 0, "epoch": state.epoch or 0}
    totals["train_runtime"] = 0  # Trainer's `log_metrics` fails on a time of NaN.
    totals["train_loss"] = statistics.fmean(losses) if losses else math.nan
    for logs in state.log_history:
        totals |= {name: logs[name] for name in totals if name in logs and "train_runtime" in logs}
    state.best_metric = spec.score
    if spec.model_dir.exists():
        # The script may move or change it. A link is safe only in the job's view, which copies on write.
        shutil.rmtree(folder := checkpoint_folder(trainer), ignore_errors=True)
        is_in_view = with_original_paths(str(folder)) != str(folder)
        shutil.copytree(
            spec.model_dir.absolute(), folder, copy_function=os.symlink if is_in_view else shutil.copy
        )
        state.best_model_checkpoint, state.best_global_step = str(folder), state.global_step
    return TrainOutput(state.global_step, totals["train_loss"], totals)
