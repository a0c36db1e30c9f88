"""Manages a sweep's files in the shared storage: where they are, which are kept, and their download."""

import contextlib
import itertools
import shutil
from collections.abc import Callable
from pathlib import Path

from orchestrator.config.fingerprint import digest
from orchestrator.config.uris import redact_text, redact_uri
from orchestrator.ledger.event_log import read_state
from orchestrator.ledger.state import SweepState, Trial
from orchestrator.ledger.storage_record import StorageRecord
from orchestrator.ledger.sweep_dir import SweepFolder
from trials.errors import SettingError
from trials.snapshot import with_original_paths
from trials.spec import CHECKPOINTS, LOG, LOG_HISTORY, MODEL, OUTPUT, TENSORBOARD, TRAINER_OUTPUT
from trials.storage import Storage, temporary_path, write_atomically
from trials.worker.input_staging import INPUTS, MARKER

_OF_A_KEPT_TRIAL = (MODEL, OUTPUT)
_OF_A_TRIAL = (*_OF_A_KEPT_TRIAL, *CHECKPOINTS, LOG, LOG_HISTORY, TENSORBOARD)
_FILES_WITH_PATHS = ("*config.json", "README.md")


class ArtifactStore:
    def __init__(self, folder: SweepFolder, place: str | None, keep_models: int, warn: Callable[[str], None]):
        """Uses `place`, the config's `storage`, or else the sweep's own folder."""
        self.config_key = "storage" if place else "output_dir"
        self._place = place
        self._keep_models = keep_models
        self._warn = warn
        self._folder = folder
        self._with_models: set[str] | None = None
        self._earlier: Storage | None = None  # It has the sweep's files, but may be in use by another.
        record = StorageRecord.read(folder) if place else None
        self._use(record.prefix if record else folder.id)
        if place and record and record.is_left_behind(folder, place):
            self._branch_off()

    def open(self) -> None:
        try:
            while self._is_anothers():
                self._branch_off()
            if not self._folder.has_begun():
                self._write_record()
            shutil.rmtree(self.inputs, ignore_errors=True)  # A killed sweep may have left stale inputs.
            self.inputs.mkdir(parents=True)
            (self.inputs / MARKER).write_text(self._folder.id)
            self.storage.send(self.inputs / MARKER)
        except (OSError, ValueError) as error:
            place = redact_uri(self._place or str(self.storage.root))
            problem = f"cannot write to {place}: {redact_text(str(error))}"
            raise SettingError(self.config_key, problem) from None

    def take_over(self, state: SweepState) -> None:
        """Gives a sweep that is resumed the files of the trials that its ledger knows, and no others."""
        # In a backup, the ledger may be the oldest file. A new trial must not go on from such a checkpoint.
        for path in self._folder.path.glob("trials/*"):
            if path.name.isdigit() and path.name not in state.trials:
                shutil.rmtree(path, ignore_errors=True)
        if earlier := self._earlier:
            for trial_id, name in itertools.product(state.trials, _OF_A_TRIAL):
                self._copy_from(earlier, Path("trials", trial_id, name))
        self._write_record()
        self._earlier = None

    def trial(self, trial_id: str) -> Path:
        return self.storage.root / "trials" / trial_id

    def clean_up(self, trial: Trial, state: SweepState) -> None:
        """Removes a finished trial's checkpoints, and the weights of all but the best few trials."""
        try:
            self._remove_unneeded(trial, state)
        except OSError as error:
            self._warn(f"cannot remove the files that trial {trial.id} no longer needs: {error}")

    def copy_checkpoint(self, donor: Trial, trial: Trial) -> None:
        """Replaces a trial's model and checkpoints with the donor's checkpoints."""
        self.storage.discard(self.trial(trial.id) / MODEL)
        for name in CHECKPOINTS:
            source, target = self.trial(donor.id) / name, self.trial(trial.id) / name
            self.storage.discard(target)
            if self.storage.receive(source):
                self.storage.publish(shutil.copytree(source, temporary_path(target)), target)

    def copy_model(self, source: Path, trial_id: str) -> bool:
        """Gives a trial a copy of another sweep's model, if it can. A link would change with the original."""
        target = self.trial(trial_id) / MODEL
        try:
            self.storage.publish(shutil.copytree(source, temporary_path(target)), target)
            if (history := source.with_name(LOG_HISTORY)).exists():
                self.storage.send(Path(shutil.copy(history, target.parent)))
        except OSError as error:
            shutil.rmtree(temporary_path(target), ignore_errors=True)
            self._warn(f"cannot copy {source}, so trial {trial_id} is trained again if it wins: {error}")
            return False
        return True

    def discard_model(self, trial_id: str) -> None:
        for name in _OF_A_KEPT_TRIAL:
            self.storage.discard(self.trial(trial_id) / name)
            shutil.rmtree(self._folder.trial(trial_id) / name, ignore_errors=True)

    def discard_weights(self, trial_ids: list[str]) -> None:
        for trial_id in trial_ids:
            for name in (*_OF_A_KEPT_TRIAL, *CHECKPOINTS):
                self.storage.discard(self.trial(trial_id) / name)
        self.close()

    def kept(self, state: SweepState) -> set[str]:
        """Returns the trials that keep their weights. One that was reused without any takes no place."""
        best = [each for each in state.ranking() if not each.lacks_model][: self._keep_models]
        # Any finalist may still win, and so may the leader if the reruns are stopped.
        if finalists := state.finalists():
            able = [each for each in state.by_own_score() if not each.lacks_model]
            best += [each for each in able if each.outcome == "completed"][: len(finalists)] + able[:1]
        return {each.id for each in best}

    def _remove_unneeded(self, trial: Trial, state: SweepState) -> None:
        if self._with_models is None:  # A kill may have interrupted an earlier clean-up.
            finished = [each.id for each in state.trials.values() if each.is_finished]
            self._with_models = set()
        else:
            finished = [trial.id]
        for trial_id in finished:
            shutil.rmtree(self.trial(trial_id) / TRAINER_OUTPUT, ignore_errors=True)
            shutil.rmtree(temporary_path(self.trial(trial_id) / MODEL), ignore_errors=True)
            for name in CHECKPOINTS:
                self.storage.discard(self.trial(trial_id) / name)
        kept = self.kept(state)
        for trial_id in self._with_models.union(finished) - kept:
            self.discard_model(trial_id)
        self._with_models = kept

    def download(self, state: SweepState) -> None:
        """Copies the logs and the kept models from the shared storage into the sweep's own folder."""
        if self._place is None:
            return
        kept = self.kept(state)
        for trial_id in state.trials:
            for name in (LOG, TENSORBOARD, *((*_OF_A_KEPT_TRIAL, LOG_HISTORY) if trial_id in kept else ())):
                stored, local = self.trial(trial_id) / name, self._folder.trial(trial_id) / name
                if self.storage.receive(stored) and stored != local:
                    local.parent.mkdir(parents=True, exist_ok=True)
                    if stored.is_dir():
                        shutil.rmtree(local, ignore_errors=True)  # It may hold an adapter, since merged.
                        shutil.copytree(stored, local)
                    else:
                        shutil.copy(stored, local)

    def restore_paths(self, state: SweepState) -> None:
        """Lets a kept adapter name its base model by the user's own path, as the snapshot is deleted."""
        for trial_id in self.kept(state):
            for name, pattern in itertools.product(_OF_A_KEPT_TRIAL, _FILES_WITH_PATHS):
                for path in (self._folder.trial(trial_id) / name).rglob(pattern):
                    with contextlib.suppress(UnicodeDecodeError):  # A script may write any encoding.
                        if (text := with_original_paths(path.read_text())) != path.read_text():
                            write_atomically(path, text)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            for entry in list(self.inputs.glob("*")):
                self.storage.discard(entry)
        shutil.rmtree(self.inputs, ignore_errors=True)

    def _use(self, prefix: str) -> None:
        folder, place, self._prefix = self._folder, self._place, prefix
        if place and "://" in place:
            self.storage = Storage(folder.path, place, prefix)
        else:
            self.storage = Storage(Path(place, prefix) if place else folder.path)
        self.inputs = self.storage.root / INPUTS

    def _branch_off(self) -> None:
        self._earlier = self._earlier or self.storage
        self._use(f"{self._folder.id}-{digest([str(self._folder.path), self._prefix])[:8]}")

    def _is_anothers(self) -> bool:
        """Finds a copy's sweep of the same second, or one that has gone further than this backup of it."""
        storage = self.storage
        if storage == Storage(self._folder.path):
            return False
        trial_ids = set(filter(str.isdigit, storage.names_in(storage.root / "trials")))
        if not self._folder.has_begun():
            return bool(trial_ids or storage.names_in(self.inputs))
        return not trial_ids <= read_state(self._folder.ledger).trials.keys()

    def _write_record(self) -> None:
        if self._place:
            StorageRecord.of(self._prefix, self._folder.path, self._place).write(self._folder)

    def _copy_from(self, earlier: Storage, inside: Path) -> None:
        source, target = earlier.root / inside, self.storage.root / inside
        if earlier.bucket is None and source.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            self.storage.discard(target)
            (shutil.copytree if source.is_dir() else shutil.copy)(source, target)
        elif earlier.bucket is not None and earlier.receive(source):
            self.storage.send(target)
