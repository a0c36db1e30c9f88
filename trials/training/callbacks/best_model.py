"""Saves a trial's weights, and loads them back into the user's own model."""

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
from trials.spec import TrialSpec
from trials.storage import StorageFailed, temporary_path
from trials.tasks.models.hub_kernels import uses_kernels
from trials.tasks.models.lora import merged_copy

WEIGHTS_FILE = "model.safetensors"
SCORE_FILE = "score.json"
_READING = ("columns", "max_length", "prefix", "max_target_length")
# torch.save and the tokenizers report a failed write in these words, and not as an OSError.
_FAILED_WRITE = ("file write failed", "unexpected pos", "iostream error", "os error")


def save_best(trainer: Any, spec: TrialSpec, score: float) -> None:
    """The score is kept beside the weights, so that the two agree wherever a kill lands."""
    draft = temporary_path(spec.model_dir)
    merges_lora = spec.splits is not None and bool(spec.settings.get("model.lora"))
    model = merged_copy(trainer.model) if merges_lora else trainer.model
    shutil.rmtree(draft, ignore_errors=True)
    with storing(draft, "the model"):
        save_weights(model, draft, as_published=spec.splits is not None)
        if hasattr(trainer.processing_class, "save_pretrained"):
            trainer.processing_class.save_pretrained(draft)
        kept = {"metric": spec.metric, "score": score, "batch_size": trainer.args.per_device_train_batch_size}
        if spec.splits is not None:  # what `predict` needs to read rows as training did
            data = spec.settings["data"]
            kept |= {"task": spec.task, "data": {key: data[key] for key in _READING if key in data}}
            kept |= {"kernels": True} if uses_kernels(trainer.model) else {}
        (draft / SCORE_FILE).write_text(json.dumps({"format": 1, **kept}))
        spec.storage.publish(draft, spec.model_dir)


def receive_model(spec: TrialSpec) -> bool:
    try:
        return spec.storage.receive(spec.model_dir)
    except OSError as error:
        raise StorageFailed(f"cannot read the model {spec.model_dir}: {error}") from error


def saved_score(spec: TrialSpec, batch_size: int) -> float | None:
    """That of the weights which an earlier attempt at the same batch size has left."""
    if not receive_model(spec):
        return None
    try:
        kept = json.loads((spec.model_dir / SCORE_FILE).read_text())
    except (FileNotFoundError, ValueError):
        return None
    return kept["score"] if kept["batch_size"] == batch_size else None


def save_weights(model: Any, folder: Path, as_published: bool = False) -> None:
    """A published model may name or stack its weights otherwise, which only `from_pretrained` undoes."""
    folder.mkdir(parents=True, exist_ok=True)
    if isinstance(model, PreTrainedModel):
        model.save_pretrained(folder, save_original_format=as_published)
    elif _has_adapters(model):
        model.save_pretrained(folder)
    else:
        # Copies, since safetensors refuses tensors that share memory, and Trainer needs every name.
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
def storing(draft: Path, what: str) -> Iterator[None]:
    """Turns a failed write into `StorageFailed`, and gives the draft's space back."""
    try:
        yield
    except Exception as error:
        is_full = draft.exists() and shutil.disk_usage(draft).free < 1 << 20
        shutil.rmtree(draft, ignore_errors=True)
        is_write = isinstance(error, OSError | SafetensorError) or any(
            wording in str(error) for wording in _FAILED_WRITE
        )
        if not (is_full or is_write):
            raise
        cause = "the disk is full" if is_full else " ".join(str(error).split())
        raise StorageFailed(f"cannot write {what} to {draft}: {cause}") from error
