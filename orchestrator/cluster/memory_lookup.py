"""Gives each attempt the cached memory measurements, and caches those that the attempt makes."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from orchestrator.cluster.loss_verdicts import LossVerdicts
from orchestrator.cluster.memory_cache import Collapse, MemoryCache, memory_key
from orchestrator.ledger.state import Trial
from trials.records import Ended, Measured, Progress, Record, Started
from trials.spec import Settings, TrialSpec


class MemoryLookup:
    def __init__(self, output_dir: Path, has_one_kind_of_device: Callable[[int], bool]) -> None:
        self.cache = MemoryCache(output_dir)
        self._has_one_kind_of_device = has_one_kind_of_device  # takes a tier
        self._workers = 1
        self._keys: dict[str, str] = {}
        self._verdicts = LossVerdicts()
        self._losses: dict[str, tuple[str, dict[str, Any]]] = {}  # by trial: the task and the settings
        self._batch_sizes: dict[str, int] = {}
        self._progress: dict[str, Progress] = {}

    def with_hints(self, trial: Trial, spec: TrialSpec, settings: Settings) -> TrialSpec | list[Record]:
        """Returns the spec with the cached measurements, or the final records if a collapse is certain.

        `settings` are the trial's own. Those of the spec have staged paths, which differ between sweeps.
        """
        key = memory_key(spec, dict(settings))
        collapse = self.cache.certain_collapse(key, trial.tier, spec)
        if collapse is None or trial.optimizer_steps or not self._has_one_kind_of_device(trial.tier):
            self._keys[trial.id] = key
            self._losses[trial.id] = loss = spec.task, dict(settings)
            self._workers = spec.workers
            known = self.cache.known(key) if self._measures_one_device(trial) else {}
            memory = replace(spec.memory, known=known, verdict=self._verdicts.known(*loss))
            return replace(spec, memory=memory)
        batch_size = spec.settings.get("training.batch_size", collapse.batch_size)
        progress = Progress(0, 0, 0, collapse.settled, 0, "unverified")
        return [Started(batch_size, None, {}), progress, collapse.ended]

    def record(self, trial: Trial, records: Sequence[Record]) -> list[Record]:
        """Caches what the records say about memory, and returns those that belong in the ledger."""
        key = self._keys[trial.id]
        for record in records:
            if isinstance(record, Measured):
                if self._measures_one_device(trial):
                    self.cache.add_measurements(key, record.device, record.findings)
                if record.verdict is not None:
                    self._verdicts.add(*self._losses[trial.id], record.verdict)
            elif isinstance(record, Started):
                self._batch_sizes[trial.id] = record.batch_size
            elif isinstance(record, Progress):
                self._progress[trial.id] = record
                if record.optimizer_steps and record.settled_batch_size:
                    self.cache.add_training(key, trial.tier, record.settled_batch_size)
            elif isinstance(record, Ended) and record.outcome == "collapsed":
                last = self._progress.get(trial.id)
                # A collapse in the middle of training may have had a transient cause.
                if last and last.optimizer_steps == 0 and last.settled_batch_size is not None:
                    ended = replace(record, measured_by=trial.id)
                    collapse = Collapse(self._batch_sizes.get(trial.id), last.settled_batch_size, ended)
                    self.cache.add_collapse(key, trial.tier, collapse)
        return [record for record in records if not isinstance(record, Measured)]

    def _measures_one_device(self, trial: Trial) -> bool:
        """Several workers report the least that any of them fits, under the first one's device name."""
        return self._workers == 1 or self._has_one_kind_of_device(trial.tier)
