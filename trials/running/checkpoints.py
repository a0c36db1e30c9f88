"""Saves a running trial now and then, and finds the point from which it can go on."""

import json
import shutil
import time
import zlib
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from tarfile import TarError
from typing import Any

from transformers import TrainerCallback

from trials.records import Notice
from trials.running.reporting import Send
from trials.running.saving import storing
from trials.spec import TrialSpec
from trials.storage import StorageFailed

FORMAT = 1
MANIFEST = "manifest.json"
READ_BYTES = 1 << 22


class Interrupted(Exception):
    pass


@dataclass(frozen=True)
class Checkpoint:
    slot: int
    step: int
    examples_seen: int
    batch_size: int
    oom_count: int
    data_fingerprint: str


def newest_checkpoint(spec: TrialSpec, send: Send) -> Checkpoint | None:
    """The newest one that is whole. It is then in its slot on this node."""
    whole = []
    for slot, folder in enumerate(spec.checkpoint_dirs):
        try:
            if spec.storage.receive(folder):
                whole.append(_verified(folder, slot))
        except (ValueError, KeyError, TypeError, FileNotFoundError, TarError) as error:
            send(Notice(f"the checkpoint {folder} is damaged ({error}), so the last good state is used"))
        except OSError as error:
            raise StorageFailed(f"cannot read the checkpoint {folder}: {error}") from error
    return max(whole, key=lambda checkpoint: checkpoint.step, default=None)


def _verified(folder: Path, slot: int) -> Checkpoint:
    manifest = json.loads((folder / MANIFEST).read_text())
    found = _checksums(folder)
    for name, checksum in manifest["files"].items():
        if found.get(name) != checksum:
            raise ValueError(f"{name} is {'not as it was written' if name in found else 'missing'}")
    return Checkpoint(**manifest["checkpoint"] | {"slot": slot})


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
        self,
        trainer: Any,
        spec: TrialSpec,
        send: Send,
        is_interrupted: Callable[[], bool],
        last: Checkpoint,
    ) -> None:
        self._trainer = trainer
        self._spec = spec
        self._send = send
        self._is_interrupted = is_interrupted
        self._last = last
        self._saved_at = time.monotonic()
        self._epochs_first_step = 0
        self._can_save = True

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._epochs_first_step = state.global_step
        self._save_if_due(state.global_step)

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.global_step != self._epochs_first_step:
            self._save_if_due(state.global_step)

    def _save_if_due(self, step: int) -> None:
        is_interrupted = self._is_interrupted()
        is_due = is_interrupted or time.monotonic() - self._saved_at >= self._spec.checkpoint_seconds
        if is_due and self._can_save and step > self._last.step:
            try:
                self._save(step)
            except StorageFailed:
                raise
            except Exception as error:  # such as a script's schedule that cannot be pickled
                self._can_save = False
                self._send(Notice(f"it cannot be checkpointed, so a restart begins again: {error!r}"))
            self._saved_at = time.monotonic()
        if is_interrupted:
            raise Interrupted

    def _save(self, step: int) -> None:
        trainer, last = self._trainer, self._last
        reporter = trainer.reporter
        checkpoint = Checkpoint(
            1 - last.slot,
            step,
            reporter.examples_seen,
            last.batch_size,
            reporter.oom_count,
            last.data_fingerprint,
        )
        folder = self._spec.checkpoint_dirs[checkpoint.slot]
        draft = Path(trainer.args.output_dir, f"checkpoint-{step}")
        shutil.rmtree(trainer.args.output_dir, ignore_errors=True)
        with storing(draft, "a checkpoint"):
            trainer._save_checkpoint(trainer.model, None)
            manifest = {"format": FORMAT, "checkpoint": asdict(checkpoint), "files": _checksums(draft)}
            (draft / MANIFEST).write_text(json.dumps(manifest))
            self._spec.storage.publish(draft, folder)
        self._last = checkpoint
