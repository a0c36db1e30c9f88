"""The head node's care of a sweep's stored files: where they lie, which are kept, and bringing them home."""

import contextlib
import shutil
from collections.abc import Callable
from pathlib import Path

from orchestrator.config.loader import LoadedConfig
from orchestrator.config.uris import redact_text, redact_uri
from orchestrator.ledger.state import SweepState, Trial
from orchestrator.ledger.sweep_dir import SweepFolder
from trials.spec import CHECKPOINTS, LOG, MODEL, TENSORBOARD, TRAINER_OUTPUT
from trials.storage import Storage, draft_of
from trials.worker.input_staging import INPUTS, MARKER


class ArtifactStore:
    def __init__(self, loaded: LoadedConfig, folder: SweepFolder, warn: Callable[[str], None]) -> None:
        self._loaded = loaded
        self._warn = warn
        self._folder = folder
        place = loaded.config.storage
        if place and "://" in place:
            self.storage = Storage(folder.path, place, folder.id)
        else:
            self.storage = Storage(Path(place, folder.id) if place else folder.path)
        self.inputs = self.storage.root / INPUTS
        self._with_models: set[str] | None = None

    def open(self) -> None:
        shutil.rmtree(self.inputs, ignore_errors=True)  # a killed sweep's may be out of date
        try:
            self.inputs.mkdir(parents=True)
            (self.inputs / MARKER).write_text(self._folder.id)
            self.storage.send(self.inputs / MARKER)
        except (OSError, ValueError) as error:
            place = redact_uri(self._loaded.config.storage or str(self.storage.root))
            key = "storage" if self._loaded.config.storage else "output_dir"
            raise self._loaded.error(key, f"cannot write to {place}: {redact_text(str(error))}") from None

    def trial(self, trial_id: str) -> Path:
        return self.storage.root / "trials" / trial_id

    def clean_up(self, trial: Trial, state: SweepState) -> None:
        """A finished trial needs no checkpoint, and only the best few keep their weights."""
        try:
            self._tidy(trial, state)
        except OSError as error:
            self._warn(f"cannot remove the files that trial {trial.id} no longer needs: {error}")

    def copy_checkpoint(self, donor: Trial, trial: Trial) -> None:
        """Gives a trial the donor's checkpoints in place of all that it had."""
        self.storage.discard(self.trial(trial.id) / MODEL)
        for name in CHECKPOINTS:
            source, target = self.trial(donor.id) / name, self.trial(trial.id) / name
            self.storage.discard(target)
            if self.storage.receive(source):
                self.storage.publish(shutil.copytree(source, draft_of(target)), target)

    def discard_weights(self, trial_ids: list[str]) -> None:
        for trial_id in trial_ids:
            for name in (MODEL, *CHECKPOINTS):
                self.storage.discard(self.trial(trial_id) / name)
        self.close()

    def _kept(self, state: SweepState) -> set[str]:
        best = state.ranking()[: self._loaded.config.keep_models]
        if (
            finalists := state.finalists()
        ):  # any may yet win, and so may the leader if the reruns are cut short
            best += [*finalists, state.by_own_score()[0]]
        return {each.id for each in best}

    def _tidy(self, trial: Trial, state: SweepState) -> None:
        if self._with_models is None:  # a kill may have cut an earlier tidying short
            newly = [each.id for each in state.trials.values() if each.is_finished]
            self._with_models = set()
        else:
            newly = [trial.id]
        for trial_id in newly:
            shutil.rmtree(self.trial(trial_id) / TRAINER_OUTPUT, ignore_errors=True)
            shutil.rmtree(draft_of(self.trial(trial_id) / MODEL), ignore_errors=True)
            for name in CHECKPOINTS:
                self.storage.discard(self.trial(trial_id) / name)
        kept = self._kept(state)
        for trial_id in self._with_models.union(newly) - kept:
            self.storage.discard(self.trial(trial_id) / MODEL)
            shutil.rmtree(self._folder.model(trial_id), ignore_errors=True)
        self._with_models = kept

    def download(self, state: SweepState) -> None:
        """Copies the logs and the kept models from the shared storage into the sweep's own folder."""
        if self._loaded.config.storage is None:
            return
        kept = self._kept(state)
        for trial_id in state.trials:
            for name in (LOG, TENSORBOARD, *([MODEL] if trial_id in kept else [])):
                stored, home = self.trial(trial_id) / name, self._folder.trial(trial_id) / name
                if self.storage.receive(stored) and stored != home:
                    home.parent.mkdir(parents=True, exist_ok=True)
                    if stored.is_dir():
                        shutil.copytree(stored, home, dirs_exist_ok=True)
                    else:
                        shutil.copy(stored, home)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            for entry in list(self.inputs.glob("*")):
                self.storage.discard(entry)
        shutil.rmtree(self.inputs, ignore_errors=True)
