"""Checkpoints a running trial at intervals, and finds the checkpoint from which it can resume."""

import json
import math
import shutil
import time
import zlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from tarfile import TarError
from typing import Any

import numpy
import torch
from transformers import TrainerCallback
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME

from trials.batching.memory import oom
from trials.batching.memory.share import SHARE
from trials.batching.patching import replaced
from trials.batching.private_transformers import checkpoint_folder, write_checkpoint
from trials.errors import InputError
from trials.masking.files import mask_files
from trials.records import Notice, Saving
from trials.spec import TrialSpec
from trials.storage import StorageFailed
from trials.training.callbacks.best_model import storing
from trials.training.callbacks.reporter import Counters, Send
from trials.training.saving.adapter import Adapter, trains_adapter
from trials.training.saving.weights import complete_checkpoint

FORMAT = 1
MANIFEST, POSITION = "manifest.json", "position.json"
READ_BYTES = 1 << 22


class TrialPaused(Exception):
    pass


@dataclass(frozen=True)
class Checkpoint:
    """Says where a trial stands. The fields are stored, and their defaults are those of a new trial."""

    data_fingerprint: str
    shrunk_to: int | None
    tally: Counters
    slot: int = 1
    step: int = 0
    epoch: int = 0
    steps_into_epoch: int = 0


def numpy_numbers_allowed() -> AbstractContextManager[Any]:
    """Lets Trainer load the numpy scalars that a schedule may leave, which `weights_only` refuses."""
    numbers: list[Any] = [numpy.float64(0), numpy.float32(0), numpy.int64(0)]
    rebuild = numbers[0].__reduce__()[0]
    return torch.serialization.safe_globals([rebuild, numpy.dtype, *(type(each.dtype) for each in numbers)])


def newest_checkpoint(spec: TrialSpec, send: Send) -> Checkpoint | None:
    """Fetches the checkpoints to this node, and returns the newest one that is intact."""
    intact = []
    for slot, folder in enumerate(spec.checkpoint_dirs):
        try:
            if spec.storage.receive(folder):
                intact.append(_verified(folder, slot))
        except (ValueError, KeyError, TypeError, AttributeError, FileNotFoundError, TarError) as error:
            send(Notice(f"the checkpoint {folder} is damaged ({error}), so the last good state is used"))
        except OSError as error:
            raise StorageFailed(f"cannot read the checkpoint {folder}: {error}") from error
    return max(intact, key=lambda checkpoint: checkpoint.step, default=None)


def _verified(folder: Path, slot: int) -> Checkpoint:
    manifest = json.loads((folder / MANIFEST).read_text())
    if manifest["format"] != FORMAT:
        raise ValueError(f"its format is {manifest['format']}, not {FORMAT}")
    found, written = _checksums(folder), manifest["files"]
    for name in sorted((found.keys() | written.keys()) - {MANIFEST}):
        # Files that the system adds, such as .DS_Store, do no harm.
        if found.get(name) != written.get(name) and not Path(name).name.startswith("."):
            raise ValueError(f"{name} is {'not as it was written' if name in found else 'missing'}")
    position = json.loads((folder / POSITION).read_text())
    return Checkpoint(**position | {"slot": slot, "tally": Counters(**position["tally"])})


def _checksums(folder: Path) -> dict[str, int]:
    sums = {}
    for path in filter(Path.is_file, folder.rglob("*")):
        checksum = 0
        with path.open("rb") as file:
            while block := file.read(READ_BYTES):
                checksum = zlib.crc32(block, checksum)
        sums[path.relative_to(folder).as_posix()] = checksum
    return sums


class Checkpointer(TrainerCallback):
    """Saves where Trainer restores the random state: before an epoch, or else after a batch is fetched.

    Both points come after the evaluation that was due, which a resumed run would otherwise skip.
    """

    def __init__(
        self, trainer: Any, spec: TrialSpec, send: Send, is_interrupted: Callable[[], bool], last: Checkpoint
    ) -> None:
        self._trainer = trainer
        self._spec = spec
        self._send = send
        self._is_interrupted = is_interrupted
        self._last = last
        self._saved_at = time.monotonic()
        self._epoch = last.epoch
        self._steps_into_epoch = last.steps_into_epoch
        self._can_save = True

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._save_if_due(state.global_step)

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._steps_into_epoch:
            self._save_if_due(state.global_step)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._steps_into_epoch += 1

    def on_prediction_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._trainer.reporter.best.is_held and self._is_interrupted():  # An evaluation may take long.
            self._trainer.reporter.best.store()

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._epoch, self._steps_into_epoch = self._epoch + 1, 0

    def _save_if_due(self, step: int) -> None:
        is_paused = self._epoch >= (self._spec.pause_at_epoch or math.inf)
        is_interrupted = is_paused or self._is_interrupted()
        is_due = is_interrupted or time.monotonic() - self._saved_at >= self._spec.checkpoint_seconds
        if is_due:  # A trial that is being stopped ends here, before any checkpoint.
            self._trainer.reporter.best.store()
        if is_due and self._can_save and step > self._last.step:
            self._trainer.reporter.catch_up()
            self._send(Saving(step))
            try:
                self._save(step)
            except StorageFailed:
                raise
            except Exception as error:  # A script's schedule may not be picklable, for example.
                SHARE.raise_if_outgrown(error)
                if oom.classify(error) in (oom.ErrorKind.POISONED, oom.ErrorKind.NEEDS_RESTART):
                    raise
                self._can_save = False
                self._send(Notice(f"it cannot be checkpointed, so a restart loses its work: {error!r:.300}"))
            self._saved_at = time.monotonic()
        if is_paused and not self._can_save:
            raise InputError("scheduler.type: pbt needs a trial that can be checkpointed")
        if is_interrupted:
            raise TrialPaused

    def _save(self, step: int) -> None:
        checkpoint = replace(
            self._last,
            tally=self._trainer.reporter.counters,
            slot=1 - self._last.slot,
            step=step,
            epoch=self._epoch,
            steps_into_epoch=self._steps_into_epoch,
        )
        temporary = checkpoint_folder(self._trainer)
        for leftover in temporary.parent.glob("checkpoint-*"):
            shutil.rmtree(leftover, ignore_errors=True)
        with storing(temporary, "a checkpoint"):
            self._write(temporary)
            mask_files(temporary)
            _check_loadable(temporary)
            (temporary / POSITION).write_text(json.dumps(asdict(checkpoint)))
            (temporary / MANIFEST).write_text(json.dumps({"format": FORMAT, "files": _checksums(temporary)}))
            self._spec.storage.publish(temporary, self._spec.checkpoint_dirs[checkpoint.slot])
        self._last = checkpoint

    def _write(self, folder: Path) -> None:
        trainer = self._trainer
        if trains_adapter(self._spec):
            # PEFT would add a model card, and any frozen embedding that has an adapter.
            with replaced(trainer, "save_model", lambda *_, **__: Adapter(trainer.model).write(folder)):
                write_checkpoint(trainer)
        else:
            write_checkpoint(trainer)
            complete_checkpoint(trainer.model, folder)


def _check_loadable(folder: Path) -> None:
    """Refuses state that Trainer would not load, because it would make every restart fail."""
    for name in (OPTIMIZER_NAME, SCHEDULER_NAME):
        with numpy_numbers_allowed():
            refused = torch.serialization.get_unsafe_globals_in_checkpoint(folder / name)
        if refused:
            raise TypeError(f"{name} holds {', '.join(sorted(refused))}, which Trainer does not load")
