"""Keeps the model of a trial's best evaluation, with its score."""

import json
import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from trials.masking.files import mask_files
from trials.prediction.model_info import SCORE_FILE, data_to_save
from trials.records import Caveat, Stored
from trials.spec import ADAPTER, TrialSpec, is_better
from trials.storage import StorageFailed, temporary_path
from trials.tasks.models.hub_kernels import uses_kernels
from trials.training.callbacks.outbox import Outbox
from trials.training.saving.adapter import Adapter, trains_adapter
from trials.training.saving.host_copy import has_room_for, host_copy_of
from trials.training.saving.trainers_files import save_trainers_files
from trials.training.saving.verification import Reference
from trials.training.saving.weights import checksum, is_saved_as_weights, save_custom_model, save_weights

# torch.save and the tokenizers report a failed write in these words, and not as an OSError.
_FAILED_WRITE = ("file write failed", "unexpected pos", "iostream error", "os error")


class BestModel:
    """Saves a trial's model whenever an evaluation improves on `score`. An adapter is held until `store`."""

    def __init__(self, trainer: Any, spec: TrialSpec, outbox: Outbox, saves: bool, score: float | None):
        self.score = score
        self._trainer = trainer
        self._spec = spec
        self._outbox = outbox
        self._saves = saves
        self._write_held: Callable[[], None] | None = None
        self._evaluated_weights: dict[int, float] = {}  # a checksum, by the step

    @property
    def is_held(self) -> bool:
        return self._write_held is not None

    def note_weights(self) -> None:
        """Call it during an evaluation, since a Trainer may swap its weights for that."""
        if self._saves and (step := self._trainer.state.global_step) not in self._evaluated_weights:
            self._evaluated_weights = {step: checksum(self._trainer.model)}

    def offer(self, score: float, metrics: dict[str, float], is_exact: bool, is_last: bool) -> None:
        trainer, spec = self._trainer, self._spec
        if self._saves and is_better(score, self.score, spec.goal):
            evaluated = self._evaluated_weights.get(trainer.state.global_step)
            reference = Reference.of(trainer, metrics, spec, is_exact, evaluated)
            self._write_held = None
            if is_last or not trainer.is_in_train:
                save_best(trainer, spec, score, reference)
            elif trains_adapter(spec):
                self._write_held = _hold_best(trainer, spec, score, reference)
            else:
                self._outbox.hold_until(_begin_saving_best(trainer, spec, score, reference))
            self.score = score
        if is_last:
            self.store()

    def store(self) -> None:
        """Writes the best adapter, if it is only held."""
        write, self._write_held = self._write_held, None
        if write is not None:
            write()
            self._outbox.send(Stored())


def save_best(trainer: Any, spec: TrialSpec, score: float, reference: Reference | None = None) -> None:
    """Saves the weights with their score beside them, so that the two agree wherever a kill lands."""
    if trains_adapter(spec):
        _hold_best(trainer, spec, score, reference)()
        return
    temporary = temporary_path(spec.model_dir)
    shutil.rmtree(temporary, ignore_errors=True)
    with storing(temporary, "the model"):
        if spec.splits is not None:
            save_weights(trainer.model, temporary, as_published=True)
        elif (caveat := save_custom_model(trainer, temporary)) and trainer.reporter is not None:
            trainer.reporter.send_once(Caveat(caveat))
        _save_other_files(trainer, spec, score, reference, temporary)
        mask_files(temporary)
        spec.storage.publish(temporary, spec.model_dir)


def _hold_best(
    trainer: Any, spec: TrialSpec, score: float, reference: Reference | None
) -> Callable[[], None]:
    """Copies the adapter to the host, and returns its write, which a better evaluation may make needless."""
    adapter, text = Adapter(trainer.model), _score_text(trainer, spec, score, reference)

    def write() -> None:
        temporary = temporary_path(spec.model_dir)
        shutil.rmtree(temporary, ignore_errors=True)
        with storing(temporary, "the adapter"):
            adapter.write(temporary / ADAPTER)
            (temporary / SCORE_FILE).write_text(text)
            mask_files(temporary)
            spec.storage.publish(temporary, spec.model_dir)

    return write


def _begin_saving_best(
    trainer: Any, spec: TrialSpec, score: float, reference: Reference | None
) -> Future[None] | None:
    """Has a thread write a copy of the weights. If there can be none, it saves at once and returns None."""
    model = _copy_to_save(trainer, spec)
    if model is None:
        save_best(trainer, spec, score, reference)
        return None
    temporary = temporary_path(spec.model_dir)
    shutil.rmtree(temporary, ignore_errors=True)
    with storing(temporary, "the model"):
        temporary.mkdir(parents=True, exist_ok=True)
        _save_other_files(trainer, spec, score, reference, temporary)  # A collator may use the tokenizer.

    def write() -> None:
        with storing(temporary, "the model"):
            save_weights(model, temporary, as_published=True)
            mask_files(temporary)
            spec.storage.publish(temporary, spec.model_dir)

    thread = ThreadPoolExecutor(1, "best-model")
    written = thread.submit(write)
    thread.shutdown(wait=False)
    return written


def _copy_to_save(trainer: Any, spec: TrialSpec) -> Any:
    """Returns a copy of the model as it is now, or None."""
    was_killed_for_memory = spec.memory.max_micro_batch is not None
    if was_killed_for_memory or not (is_saved_as_weights(trainer) and has_room_for(trainer.model)):
        return None
    return host_copy_of(trainer.model)


def _save_other_files(
    trainer: Any, spec: TrialSpec, score: float, reference: Reference | None, folder: Path
) -> None:
    if spec.splits is None:
        save_trainers_files(trainer, folder)
    elif hasattr(trainer.processing_class, "save_pretrained"):
        trainer.processing_class.save_pretrained(folder)
    (folder / SCORE_FILE).write_text(_score_text(trainer, spec, score, reference))


def _score_text(trainer: Any, spec: TrialSpec, score: float, reference: Reference | None) -> str:
    kept = {"metric": spec.metric, "score": score, "batch_size": trainer.args.per_device_train_batch_size}
    if spec.splits is not None:
        kept |= {"task": spec.task, "data": data_to_save(spec.task, spec.settings["data"])}
        kept |= {"kernels": True} if uses_kernels(trainer.model) else {}
    kept |= {"reference": asdict(reference)} if reference else {}
    return json.dumps({"format": 1, **kept})


def receive_model(spec: TrialSpec) -> bool:
    try:
        return spec.storage.receive(spec.model_dir)
    except OSError as error:
        raise StorageFailed(f"cannot read the model {spec.model_dir}: {error}") from error


def saved_score(spec: TrialSpec, batch_size: int) -> float | None:
    """Returns the score of the weights which an earlier attempt at the same batch size has left."""
    kept = read_score_file(spec) if receive_model(spec) else {}
    return kept["score"] if kept.get("batch_size") == batch_size else None


def read_score_file(spec: TrialSpec) -> dict[str, Any]:
    try:
        return json.loads((spec.model_dir / SCORE_FILE).read_text())
    except (FileNotFoundError, ValueError):
        return {}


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
