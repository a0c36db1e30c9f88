"""Reads the trials of earlier sweeps, and says which of their results hold on any machine."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from orchestrator.ledger import events
from orchestrator.ledger.event_log import read_events
from orchestrator.ledger.moves import Place, in_paths_of
from orchestrator.ledger.state import RANKED_OUTCOMES, SweepState, Trial
from orchestrator.ledger.sweep_dir import SweepFolder
from trials.errors import InputError
from trials.prediction.model_info import SCORE_FILE
from trials.records import Started

_Record = TypeVar("_Record")
_UNREUSABLE_OUTCOMES = {"collapsed": "collapsed, which depends on the hardware", "failed": "failed"}


@dataclass(eq=False)
class EarlierTrial:
    folder: SweepFolder
    config: dict[str, Any]  # of its sweep
    sweeps_reads: set[tuple[str, str]]  # by any of its sweep's jobs, which may have filled a cache for it
    trial: Trial
    settings: dict[str, Any]
    history: list[events.TrialEvent]  # of the training that gave its result

    @property
    def origin(self) -> str:
        return self.trial.reused_from or f"{self.folder.id}/{self.trial.id}"

    @property
    def is_whole(self) -> bool:
        return self.trial.outcome != "stopped_early"

    @property
    def conditions(self) -> list[dict[str, str]]:
        return [each.conditions for each in self.history if isinstance(each, events.TrialLaunched)]

    def records(self, kind: type[_Record]) -> list[_Record]:
        reported = (each.record for each in self.history if isinstance(each, events.Reported))
        return [record for record in reported if isinstance(record, kind)]

    @cached_property
    def started(self) -> Started:
        return self.records(Started)[-1]

    @cached_property
    def model(self) -> Path | None:
        """Returns the folder of the weights that got its score, if they are still there."""
        folder = self.folder.model(self.trial.id)
        with suppress(OSError, ValueError, KeyError, TypeError):
            if json.loads((folder / SCORE_FILE).read_text())["score"] == self.trial.score:
                return folder
        return None

    def flaw(self) -> str | None:
        """Says why the same experiment might end otherwise, if it might."""
        trial = self.trial
        if trial.outcome not in (*RANKED_OUTCOMES, "diverged") or not self.records(Started):
            return _UNREUSABLE_OUTCOMES.get(trial.outcome or "", "not finished")
        if trial.is_mutated:
            return "mutated by pbt"
        if trial.shrinks or trial.is_unverified or trial.exactness == "approximate":
            return "shrunk, unverified or approximate, so with a score that depends on the memory"
        if not all(self.conditions):
            return "trained by an earlier release, which did not record enough to compare"
        return None


def earlier_trials(
    folders: Iterable[SweepFolder], today: Place, warn: Callable[[str], None]
) -> Iterator[EarlierTrial]:
    for folder in folders:
        try:
            yield from _read(folder, today)
        except (InputError, OSError) as error:
            warn(f"nothing is reused from {folder.id}: {error}")


def _read(folder: SweepFolder, today: Place) -> list[EarlierTrial]:
    state, settings = SweepState(), {}
    histories: dict[str, list[events.TrialEvent]] = defaultdict(list)
    reads: set[tuple[str, str]] = set()
    for event in in_paths_of(today, read_events(folder.ledger)):
        # What follows a trial's end is the check of its model, which the new sweep makes for itself.
        if isinstance(event, events.TrialCreated):
            settings[event.trial] = event.settings
        elif isinstance(event, events.TrialReset):
            histories[event.trial].clear()
        elif isinstance(event, events.TrialEvent) and not state.trials[event.trial].is_finished:
            histories[event.trial].append(event)
        reads |= events.reads_in(event).items()
        state.apply(event)
    return [
        EarlierTrial(folder, state.config, reads, trial, settings[trial.id], histories[trial.id])
        for trial in state.trials.values()
    ]
