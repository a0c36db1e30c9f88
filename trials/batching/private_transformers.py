"""Wraps every private name of transformers that the project uses."""

from pathlib import Path
from typing import Any

import torch

# This names the attribute with which a layer runs its `forward` under activation checkpointing.
CHECKPOINT_FUNCTION = "_gradient_checkpointing_func"


class PrivateTrainerNames:
    # This overrides Trainer's count in evaluation, which includes a first token that GPT-2 never predicts.
    _evaluation_items: float | None = None

    def _run_epoch(self, *args: Any, **kwargs: Any) -> Any:
        kwargs["train_dataloader"] = self._epoch_loader(kwargs["train_dataloader"])  # type: ignore[attr-defined]
        return super()._run_epoch(*args, **kwargs)  # type: ignore[misc]

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> Any:
        counted = super()._get_num_items_in_batch(batch_samples, device)  # type: ignore[misc]
        if counted is None or self._evaluation_items is None:
            return counted
        return torch.full((), self._evaluation_items, device=device)  # `torch.tensor` would wait for it.


class ResumePositionMixin:
    """Resumes at a given position. Trainer takes a stream for one epoch, and misplaces any later epoch."""

    resume_position: tuple[int, int] | None = None  # It holds the epoch and the steps taken in it.

    def _init_training_state(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
        derived = super()._init_training_state(*args, **kwargs)  # type: ignore[misc]
        return self.resume_position or derived


def stock_item_count(trainer: Any, inputs: Any) -> Any:
    """Returns the `num_items_in_batch` that Trainer would pass with these inputs."""
    return trainer._get_num_items_in_batch([inputs], trainer.args.device)


def on_device(trainer: Any, inputs: Any) -> Any:
    """Returns the inputs as a loss gets them. A subclass may change them, so never prepare any twice."""
    return trainer._prepare_inputs(inputs)


def forget_evaluation_loaders(trainer: Any) -> None:
    """Clears Trainer's cache, whose one loader for all unnamed datasets would score the wrong one."""
    vars(trainer).pop("_eval_dataloaders", None)


def checkpoint_folder(trainer: Any) -> Path:
    return Path(trainer.args.output_dir, f"checkpoint-{trainer.state.global_step}")


def write_checkpoint(trainer: Any) -> None:
    """Writes a checkpoint to `checkpoint_folder`."""
    trainer._save_checkpoint(trainer.model, None)


def set_last_rates(schedule: Any, rates: list[float]) -> None:
    """Sets the learning rates that Trainer logs, which it reads from the schedule and not the optimizer."""
    schedule._last_lr = rates


def load_saved_model(trainer: Any, folder: str) -> None:
    """Loads what `save_pretrained` wrote, shards and adapters too, into the Trainer's model."""
    trainer._load_from_checkpoint(folder)
