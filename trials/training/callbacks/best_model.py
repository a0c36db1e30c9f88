"""Saves a trial's weights, and loads them back into a custom Trainer's model."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from transformers import PreTrainedModel

from trials.batching.private_transformers import load_saved_model
from trials.prediction.model_info import SCORE_FILE, data_to_save
from trials.spec import TrialSpec
from trials.storage import StorageFailed, temporary_path
from trials.tasks.models.hub_kernels import uses_kernels
from trials.tasks.models.lora import merged_copy

WEIGHTS_FILE = "model.safetensors"
# torch.save and the tokenizers report a failed write in these words, and not as an OSError.
_FAILED_WRITE = ("file write failed", "unexpected pos", "iostream error", "os error")


def save_best(trainer: Any, spec: TrialSpec, score: float) -> None:
    """Saves the weights with their score beside them, so that the two agree wherever a kill lands."""
    temporary = temporary_path(spec.model_dir)
    merges_lora = spec.splits is not None and bool(spec.settings.get("model.lora"))
    model = merged_copy(trainer.model) if merges_lora else trainer.model
    shutil.rmtree(temporary, ignore_errors=True)
    with storing(temporary, "the model"):
        save_weights(model, temporary, as_published=spec.splits is not None)
        if hasattr(trainer.processing_class, "save_pretrained"):
            trainer.processing_class.save_pretrained(temporary)
        kept = {"metric": spec.metric, "score": score, "batch_size": trainer.args.per_device_train_batch_size}
        if spec.splits is not None:
            kept |= {"task": spec.task, "data": data_to_save(spec.task, spec.settings["data"])}
            kept |= {"kernels": True} if uses_kernels(trainer.model) else {}
        (temporary / SCORE_FILE).write_text(json.dumps({"format": 1, **kept}))
        spec.storage.publish(temporary, spec.model_dir)


def receive_model(spec: TrialSpec) -> bool:
    try:
        return spec.storage.receive(spec.model_dir)
    except OSError as error:
        raise StorageFailed(f"cannot read the model {spec.model_dir}: {error}") from error


def saved_score(spec: TrialSpec, batch_size: int) -> float | None:
    """Returns the score of the weights which an earlier attempt at the same batch size has left."""
    if not receive_model(spec):
        return None
    try:
        kept = json.loads((spec.model_dir / SCORE_FILE).read_text())
    except (FileNotFoundError, ValueError):
        return None
    return kept["score"] if kept["batch_size"] == batch_size else None


def save_weights(model: Any, folder: Path, as_published: bool = False) -> None:
    """Saves any model. Only `from_pretrained` can load the published form, which may rename weights."""
    folder.mkdir(parents=True, exist_ok=True)
    if isinstance(model, PreTrainedModel):
        model.save_pretrained(folder, save_original_format=as_published)
    elif _has_adapters(model):
        model.save_pretrained(folder)
    else:
        # They are copied, since safetensors refuses tensors that share memory, and Trainer needs every name.
        copies = {
            name: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
            for name, tensor in model.state_dict().items()
        }
        save_file(copies, folder / WEIGHTS_FILE, metadata={"format": "pt"})


def load_weights(trainer: Any, folder: Path) -> None:
    if isinstance(trainer.model, PreTrainedModel) or _has_adapters(trainer.model):
        load_saved_model(trainer, str(folder))
    else:
        trainer.model.load_state_dict(load_file(folder / WEIGHTS_FILE))


def _has_adapters(model: Any) -> bool:
    return hasattr(model, "peft_config") and hasattr(model, "save_pretrained")


@contextmanager
def storing(temporary: Path, what: str) -> Iterator[None]:
    """Turns a failed write into `StorageFailed`, and frees the temporary folder's space."""
    try:
        yield
    except Exception as error:
        is_full = temporary.exists() and shutil.disk_usage(temporary).free < 1 << 20
        shutil.rmtree(temporary, ignore_errors=True)
        is_write = isinstance(error, OSError | SafetensorError) or any(
            wording in str(error) for wording in _FAILED_WRITE
        )
        if not (is_full or is_write):
            raise
        cause = "the disk is full" if is_full else " ".join(str(error).split())
        raise StorageFailed(f"cannot write {what} to {temporary}: {cause}") from error
