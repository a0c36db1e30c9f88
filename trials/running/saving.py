"""Saves a trial's weights, and loads them back into the user's own model."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_model, save_model

from trials.batching.private_transformers import load_saved_model
from trials.running.lora import merged_copy
from trials.spec import TrialSpec
from trials.storage import StorageFailed, draft_of

WEIGHTS_FILE = "model.safetensors"
SCORE_FILE = "score.json"
# torch.save and the tokenizers report a failed write in these words, and not as an OSError.
_FAILED_WRITE = ("file write failed", "unexpected pos", "iostream error", "os error")


def save_best(trainer: Any, spec: TrialSpec, score: float) -> None:
    """The score is kept beside the weights, so that the two agree wherever a kill lands."""
    draft = draft_of(spec.model_dir)
    merges_lora = spec.splits is not None and bool(spec.settings.get("model.lora"))
    model = merged_copy(trainer.model) if merges_lora else trainer.model
    shutil.rmtree(draft, ignore_errors=True)
    with storing(draft, "the model"):
        save_weights(model, draft)
        if hasattr(trainer.processing_class, "save_pretrained"):
            trainer.processing_class.save_pretrained(draft)
        kept = {"metric": spec.metric, "score": score, "batch_size": trainer.args.per_device_train_batch_size}
        (draft / SCORE_FILE).write_text(json.dumps({"format": 1, **kept}))
        spec.storage.publish(draft, spec.model_dir)


def saved_score(spec: TrialSpec, batch_size: int) -> float | None:
    """That of the weights which an earlier attempt at the same batch size has left."""
    if not spec.storage.receive(spec.model_dir):
        return None
    try:
        kept = json.loads((spec.model_dir / SCORE_FILE).read_text())
    except (FileNotFoundError, ValueError):
        return None
    return kept["score"] if kept["batch_size"] == batch_size else None


def save_weights(model: Any, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if hasattr(model, "save_pretrained"):
        model.save_pretrained(folder)
    else:  # unlike Trainer's own saving, this copes with shared towers
        save_model(model, str(folder / WEIGHTS_FILE))


def load_weights(trainer: Any, folder: Path) -> None:
    if hasattr(trainer.model, "save_pretrained"):
        load_saved_model(trainer, str(folder))
    else:
        load_model(trainer.model, folder / WEIGHTS_FILE)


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
