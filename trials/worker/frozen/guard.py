"""Checks a job's inputs and device before it starts, and before each of its results is stored."""

from dataclasses import replace
from pathlib import Path

from huggingface_hub import constants

import trials
from trials.hidden_gpus import hide_gpus
from trials.records import Ended, Evaluated, Record, Rejected, Scored, Started, Tested, is_awaited
from trials.spec import TrialSpec
from trials.tasks import is_script
from trials.worker.frozen.device import gpu_failure
from trials.worker.frozen.files import FileGuard
from trials.worker.frozen.hub import pin_commits
from trials.worker.frozen.mirror import Mirror


class Guard:
    def __init__(self, spec: TrialSpec, node_folder: Path) -> None:
        """Changes this process for good, so it is only for a job's own. The job runs on `self.spec`."""
        self.spec = spec
        if not spec.gpus:
            hide_gpus()
        self._commits = pin_commits(spec.hub_commits)
        self._files: FileGuard | None = None
        self._reported: set[str] = set()
        if spec.snapshot is not None:
            mirror = Mirror(node_folder, Path(spec.snapshot))
            self.spec, self._files = mirror.enter(spec), FileGuard(mirror)
            if is_script(spec.task):  # A program that it starts can write past its private folder.
                mirror.discard_outputs()
            if spec.splits is None:
                mirror.unfold_scanned_folders()
                caches = map(Path, (constants.HF_HOME, constants.HF_HUB_CACHE))
                # A forked job has the driver's frames, whose source a library opens to inspect its stack.
                own = (Path(trials.__file__).parents[1] / name for name in ("trials", "orchestrator"))
                self._files.watch([node_folder, spec.storage.root, *own, *caches])

    def failure(self, trainer_device: str | None = None) -> Ended | None:
        return gpu_failure(self.spec.gpus, trainer_device) or (self._files.failure() if self._files else None)

    def checked(self, record: Record) -> Record:
        """Returns what to send in the record's place, which is the job's end if a check fails."""
        if isinstance(record, Started | Evaluated):
            record = replace(record, reads=self._new_reads())
        if isinstance(record, Started):
            if self._files:
                self._files.is_building = False
            commits = " ".join(f"{key.rpartition('@')[0]}@{each}" for key, each in self._commits.items())
            facts = record.facts | ({"hub_commits": commits} if commits else {})
            return self.failure(facts.get("device")) or replace(record, facts=facts)
        # The awaited records come before each save of weights or of a checkpoint.
        if is_awaited(record) or isinstance(record, Tested | Scored | Rejected):
            return self.failure() or record
        return record

    def _new_reads(self) -> dict[str, str]:
        reads = self._commits | (self._files.reads if self._files else {})
        new = {name: version for name, version in reads.items() if name not in self._reported}
        self._reported.update(new)
        return new
