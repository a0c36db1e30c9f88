"""Writes the files that `Trainer.save_model` puts beside the weights."""

import copy
import io
import pickle
from pathlib import Path
from typing import Any

import torch
from transformers.trainer import TRAINING_ARGS_NAME

from trials.training.saving.private_trainer import has_own_saving


def save_trainers_files(trainer: Any, folder: Path) -> None:
    processor = trainer.processing_class
    if processor is None:
        processor = getattr(trainer.data_collator, "tokenizer", None)
    if hasattr(processor, "save_pretrained"):
        processor.save_pretrained(folder)
    if (folder / TRAINING_ARGS_NAME).exists() or not has_own_saving(trainer):
        _save_arguments(trainer.args, folder / TRAINING_ARGS_NAME)


def _save_arguments(args: Any, file: Path) -> None:
    """Leaves out the Hub's token, since the folder may go to a registry."""
    args, content = copy.copy(args), io.BytesIO()
    vars(args)["hub_token"] = None
    try:
        torch.save(args, content)
    except (pickle.PicklingError, AttributeError, TypeError):  # No library needs them to load the model.
        return
    file.write_bytes(content.getvalue())
