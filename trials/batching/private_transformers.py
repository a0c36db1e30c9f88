"""Every private name of transformers that the project uses."""

from typing import Any

import torch


class PrivateTrainerNames:
    # Set while a pass is evaluated. Trainer's own count includes a first token that GPT-2 never predicts.
    _evaluation_items: float | None = None

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> Any:
        counted = super()._get_num_items_in_batch(batch_samples, device)  # type: ignore[misc]
        if counted is None or self._evaluation_items is None:
            return counted
        return torch.tensor(self._evaluation_items, device=device)


def stock_item_count(trainer: Any, inputs: Any) -> Any:
    """The `num_items_in_batch` that Trainer would pass with these inputs."""
    return trainer._get_num_items_in_batch([inputs], trainer.args.device)


def on_device(trainer: Any, inputs: Any) -> Any:
    return trainer._prepare_inputs(inputs)


def forget_evaluation_loaders(trainer: Any) -> None:
    """Trainer keeps one loader for all unnamed evaluation sets, and would score the wrong one."""
    vars(trainer).pop("_eval_dataloaders", None)


def save_checkpoint(trainer: Any) -> None:
    """Writes all that a resume needs to `checkpoint-<step>` in the Trainer's output folder."""
    trainer._save_checkpoint(trainer.model, None)


def load_saved_model(trainer: Any, folder: str) -> None:
    """Loads what `save_pretrained` wrote, shards and adapters too, into the Trainer's model."""
    trainer._load_from_checkpoint(folder)
