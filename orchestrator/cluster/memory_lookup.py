"""Hands each attempt what the memory book knows, and puts what the attempt finds into the book."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from orchestrator.cluster.memory_cache import Collapse, MemoryCache, memory_key
from orchestrator.config.loader import LoadedConfig
from orchestrator.ledger.state import Trial
from trials.records import Ended, Measured, Progress, Record, Started
from trials.spec import TrialSpec


class MemoryLookup:
    def __init__(self, loaded: LoadedConfig, has_one_kind_of_device: Callable[[int], bool]) -> None:
        self.book = MemoryCache(loaded.config.output_dir)
        self._loaded = loaded
        self._has_one_kind_of_device = has_one_kind_of_device  # of a tier
        self._keys: dict[str, str] = {}
        self._batch_sizes: dict[str, int] = {}
        self._progress: dict[str, Progress] = {}

    def with_hints(self, trial: Trial, spec: TrialSpec) -> TrialSpec | list[Record]:
        """The spec with what is known, or else the records of a collapse that needs no device."""
        key = memory_key(spec, dict(self._loaded.settings(trial.params)))
        collapse = self.book.certain_collapse(key, trial.tier, spec)
        if collapse is None or trial.optimizer_steps or not self._has_one_kind_of_device(trial.tier):
            self._keys[trial.id] = key
            return replace(spec, memory=replace(spec.memory, known=self.book.known(key)))
        batch_size = spec.settings.get("training.batch_size", collapse.batch_size)
        finding, _, advice = collapse.reason.partition(". ")
        return [
            Started(batch_size, None, {}),
            Progress(0, 0, 0, collapse.settled, 0, "unverified"),
            Ended("collapsed", f"{finding}, as trial {collapse.trial_id} measured. {advice}"),
        ]

    def record(self, trial: Trial, records: Sequence[Record]) -> list[Record]:
        """The records that are not for the book alone."""
        key = self._keys[trial.id]
        for record in records:
            if isinstance(record, Measured):
                self.book.note_findings(key, record.device, record.findings)
            elif isinstance(record, Started):
                self._batch_sizes[trial.id] = record.batch_size
            elif isinstance(record, Progress):
                self._progress[trial.id] = record
                if record.optimizer_steps and record.settled_batch_size:
                    self.book.note_training(key, trial.tier, record.settled_batch_size)
            elif isinstance(record, Ended) and record.outcome == "collapsed":
                last = self._progress.get(trial.id)
                # A fall in the middle of training may have had a passing cause.
                if last and last.optimizer_steps == 0 and last.settled_batch_size is not None:
                    batch_size = self._batch_sizes.get(trial.id)
                    collapse = Collapse(trial.id, batch_size, last.settled_batch_size, record.reason or "")
                    self.book.note_collapse(key, trial.tier, collapse)
        return [record for record in records if not isinstance(record, Measured)]


def without_witness(reason: str) -> str:
    """A recalled collapse's reason, less the trial that measured it."""
    return re.sub(r", as trial \d+ measured", "", reason)
