"""Saves a trial's weights, and loads them back into the user's own model."""

import shutil
from pathlib import Path
from typing import Any

from safetensors.torch import load_model, save_model

from trials.batching.private_transformers import load_saved_model
from trials.running.lora import merged_copy

WEIGHTS_FILE = "model.safetensors"


def save_weights(trainer: Any, folder: Path, merge_lora: bool) -> None:
    """Replaces the folder only once the new one is whole."""
    draft = folder.with_name(f"{folder.name}.draft")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    model = merged_copy(trainer.model) if merge_lora else trainer.model
    if hasattr(model, "save_pretrained"):
        model.save_pretrained(draft)
    else:
        save_model(
            model, str(draft / WEIGHTS_FILE)
        )  # unlike Trainer's own saving, it copes with shared towers
    if hasattr(trainer.processing_class, "save_pretrained"):
        trainer.processing_class.save_pretrained(draft)
    shutil.rmtree(folder, ignore_errors=True)
    draft.rename(folder)


def load_weights(trainer: Any, folder: Path) -> None:
    if hasattr(trainer.model, "save_pretrained"):
        load_saved_model(trainer, str(folder))
    else:
        load_model(trainer.model, folder / WEIGHTS_FILE)
