"""Decides what runs next and what stops, and writes each decision to the ledger. It starts nothing itself."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from orchestrator.config.loading import LoadedConfig
from orchestrator.config.uris import redact_text, without_secrets
from orchestrator.sweep.faults import Retry, shared_error, what_follows
from orchestrator.sweep.ledger import Ledger, read_events
from orchestrator.sweep.looking import closing_events
from orchestrator.sweep.pruning import Pruner
from orchestrator.sweep.search import Search
from orchestrator.sweep.state import Event, SweepState, Trial
from trials.records import Ended, Notice, Record
from trials.spec import Job


@dataclass(frozen=True)
class Attempt:
    """One run of a job, in a fresh process."""

    trial: Trial
    job: Job


class Conductor:
    def __init__(self, loaded: LoadedConfig, ledger: Ledger, on_finished: Callable[[Trial], None]) -> None:
        config = loaded.config
        self._loaded = loaded
        self._ledger = ledger
        self._state = ledger.state
        self._on_finished = on_finished
        self._search = Search(config.parameters, config.search, config.metric.goal)
        self._pruner = Pruner(config.scheduler, config.metric.goal)
        self._is_exhausted = False
        self._test_restarts = 0
        self.attempts_out = 0
        self.stopping: tuple[str, str] | None = None  # the sweep's status and its reason
        self._take_up_history()
        self._queue = deque(trial for trial in self._state.trials.values() if not trial.is_finished)

    def next_attempt(self) -> Attempt | None:
        """None if nothing can start now. With no attempt out either, the sweep is over."""
        if self.stopping:
            return None
        if trial := self._queue.popleft() if self._queue else self._new_trial():
            self._ledger.append("trial_launched", trial=trial.id)
            attempt = Attempt(trial, "train")
        elif not self.attempts_out and (winner := self._state.winner()) and winner.test_metrics is None:
            attempt = Attempt(winner, "test")
        else:
            return None
        self.attempts_out += 1
        return attempt

    def note(self, attempt: Attempt, records: Sequence[Record]) -> bool:
        """Takes in an attempt's records, and says whether it is to go on."""
        trial = attempt.trial
        for record in records:
            ended = record if isinstance(record, Ended) else self._write(trial, record)
            if ended is not None:
                self.attempts_out -= 1
                (self._end_training if attempt.job == "train" else self._end_test)(trial, ended)
                return False
        return True

    def stop(self, status: str, reason: str) -> None:
        self.stopping = self.stopping or (status, reason)

    def close(self) -> None:
        for event in closing_events(self._state, *self.stopping or ("completed", None)):
            self._ledger.append(event.pop("event"), **event)

    def _take_up_history(self) -> None:
        """Gives the search and the pruner the ledger's events in order, as if they had just happened."""
        past, stops = SweepState(), {}
        for event, _ in read_events(self._ledger.path):
            past.apply(event)
            if reason := self._learn(past, event):
                stops[event["trial"]] = reason
        for trial_id, reason in stops.items():
            if not self._state.trials[trial_id].is_finished:  # the driver died before it could say so
                self._finish(self._state.trials[trial_id], Ended("stopped_early", reason))

    def _learn(self, state: SweepState, event: Event) -> str | None:
        """Gives the reason to stop the event's trial, if the event is one."""
        match event["event"]:
            case "trial_created":
                self._search.note_created(state.trials[event["trial"]])
            case "trial_ended" if state.trials[event["trial"]].is_finished:
                self._search.note_finished(state.trials[event["trial"]])
            case "evaluated":
                return self._pruner.reason_to_stop(state.trials[event["trial"]], event)
        return None

    def _append(self, kind: str, trial_id: str, **fields: Any) -> str | None:
        self._ledger.append(kind, trial=trial_id, **fields)
        return self._learn(self._state, {"event": kind, "trial": trial_id, **fields})

    def _new_trial(self) -> Trial | None:
        count, most = len(self._state.trials), self._loaded.config.search.max_trials
        if count >= most or self._is_exhausted:
            return None
        params = self._search.suggest()
        if params is None:
            self._is_exhausted = True
            self._ledger.append("notice", text=f"the search space holds only {count} different settings")
            return None
        trial_id = f"{count + 1:03}"
        settings = without_secrets(dict(self._loaded.settings(params)))
        self._append("trial_created", trial_id, params=params, settings=settings)
        return self._state.trials[trial_id]

    def _write(self, trial: Trial, record: Record) -> Ended | None:
        reason = self._append(type(record).__name__.lower(), trial.id, **asdict(record))
        return None if reason is None else Ended("stopped_early", reason)

    def _end_training(self, trial: Trial, ended: Ended) -> None:
        config = self._loaded.config
        if self.stopping and (ended.fault or ended.outcome == "interrupted"):
            self._finish(trial, Ended("interrupted", self.stopping[1]))
            return
        sequel = what_follows(trial, ended, 1 + len(config.resources.tiers), config.recovery.max_restarts)
        if isinstance(sequel, Retry):
            self._append("trial_requeued", trial.id, **asdict(sequel))
            self._queue.append(trial)
            return
        self._finish(trial, sequel)
        if sequel.fault == "storage":
            self.stop("interrupted", sequel.reason or "")
        elif sequel.outcome == "failed" and (error := shared_error(self._state.trials.values())):
            self.stop("failed", f"the first trials all failed with the same error: {error}")

    def _finish(self, trial: Trial, ended: Ended) -> None:
        self._append(
            "trial_ended", trial.id, outcome=ended.outcome, reason=ended.reason and redact_text(ended.reason)
        )
        if trial.is_finished:
            self._on_finished(trial)

    def _end_test(self, trial: Trial, ended: Ended) -> None:
        self._on_finished(trial)
        if trial.test_metrics is not None or self.stopping:
            return
        if ended.fault and self._test_restarts < self._loaded.config.recovery.max_restarts:
            self._test_restarts += 1
            return
        if ended.outcome != "completed":
            self._write(trial, Notice(f"it could not be scored on the test split: {ended.reason}"))
        self._append("tested", trial.id, metrics={})
