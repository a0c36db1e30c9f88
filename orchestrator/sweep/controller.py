"""Decides what runs next and what stops, and writes each decision to the ledger. It starts nothing itself."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace

from orchestrator.cluster.artifacts import ArtifactStore
from orchestrator.config.loader import LoadedConfig
from orchestrator.config.schema.search_space import Params, count
from orchestrator.ledger import events
from orchestrator.ledger.event_log import Ledger, read_events
from orchestrator.ledger.moves import Place, in_paths_of
from orchestrator.ledger.reader import closing_events
from orchestrator.ledger.state import Attempt, SweepState, Trial
from orchestrator.schedulers import make_scheduler
from orchestrator.schedulers.base import Scheduler
from orchestrator.schedulers.early_stopping import Pruner
from orchestrator.schedulers.retry_policy import retry_or_end, shared_error
from orchestrator.schedulers.stop_conditions import StopConditions
from orchestrator.search.samplers import make_sampler
from orchestrator.search.samplers.base import Sampler
from orchestrator.search.samplers.observations import Evidence
from orchestrator.search.searcher import Searcher
from orchestrator.search.trial_generator import TrialGenerator
from orchestrator.sweep.kept_models import KeptModels
from trials.errors import InputError
from trials.records import (
    SWEEP_FAULTS,
    Caveat,
    DeviceUsed,
    Ended,
    Evaluated,
    Notice,
    Progress,
    Record,
    Rejected,
    Unread,
)

# A trial's cost goes into the ledger in amounts of this size, so a killed driver loses no more of it.
DEVICE_SECONDS_A_LINE = 30
SECONDS_TO_STORE = 300  # that a stop waits for a held adapter, in case its trial hangs


def sampler_and_scheduler(loaded: LoadedConfig) -> tuple[Sampler, Scheduler]:
    """Builds the two, which also checks them. Raises InputError."""
    config = loaded.config
    scheduler = make_scheduler(config.scheduler)
    if errors := [str(loaded.error(*each)) for each in scheduler.check(config.parameters, config.search)]:
        raise InputError("\n".join(errors))
    return make_sampler(config.search, config.parameters, str(loaded.path.parent)), scheduler


class SweepController:
    def __init__(
        self,
        loaded: LoadedConfig,
        ledger: Ledger,
        artifacts: ArtifactStore,
        conditions_of: Callable[[Params], dict[str, str]] = lambda params: {},
    ) -> None:
        self._conditions_of = conditions_of
        self._loaded = loaded
        self._config = config = loaded.config
        self._ledger = ledger
        self._state = state = ledger.state
        self._artifacts = artifacts
        sampler, self._scheduler = sampler_and_scheduler(loaded)
        sampler.learn_from(Evidence(**state.evidence))
        self._searcher = Searcher(sampler, config.metric.goal, state.first_settings)
        self._generator = TrialGenerator(self._searcher, loaded)
        self._pruner = Pruner(self._scheduler, config.metric.goal)
        # An unverified score may be false, so it must stop no verified trial.
        self._unverified_pruner = Pruner(make_scheduler(config.scheduler), config.metric.goal)
        self._limits = StopConditions(config, state)
        self._running = 0
        self._kept_models = KeptModels(loaded, state, artifacts, self._write, self.stop)
        self._unwritten: dict[str, DeviceUsed] = {}  # by trial
        self._saving_best: set[str] = set()  # stopping these now would part their weights from their score
        self._waiting_stops: dict[str, tuple[Ended, float]] = {}  # by trial, with their deadlines
        self.stopping: tuple[str, str] | None = None  # the sweep's status and its reason
        self._replay()
        self._queue = deque(trial for trial in self._unfinished() if trial.rounds < state.round)

    def next_attempt(self) -> Attempt | None:
        """Returns None if nothing can start now. If nothing is running either, the sweep is over."""
        if self.stopping:
            return None
        attempt: Attempt | None
        if trial := self._next_trial() or self._next_to_retrain():
            self._append(events.TrialLaunched(trial.id, self._conditions_of(trial.params)))
            attempt = Attempt(trial, "train")
        elif self._running or not (attempt := self._kept_models.next_attempt()):
            return None
        self._running += 1
        return attempt

    def on_records(self, attempt: Attempt, records: Sequence[Record]) -> bool:
        """Takes in an attempt's records, and says whether it is to go on."""
        trial, ended = attempt.trial, None
        for record in records:
            if isinstance(record, Progress) and f"eval_{self._config.metric.name}" in record.metrics:
                self._saving_best.add(trial.id)
            elif isinstance(record, Progress | Evaluated | Ended):
                self._saving_best.discard(trial.id)
            if ended := record if isinstance(record, Ended) else self._write(trial, record):
                break
        # A trial is not stopped after its final evaluation.
        is_ending = records and isinstance(records[-1], Evaluated) and records[-1].is_last
        may_stop = attempt.job == "train" and not is_ending and trial.id not in self._saving_best
        if not ended and may_stop and not trial.is_retrained and (reason := self._limits.reason()):
            ended = Ended("stopped_early", reason)
        if not ended and self.stopping and attempt.job != "train":  # It has nothing to save.
            ended = Ended("interrupted", self.stopping[1])
        if ended := self._once_stored(trial, ended, may_stop):
            self._running -= 1
            self._write_cost(trial.id)
            if attempt.job == "train":
                self._end_training(trial, ended)
            else:
                self._kept_models.on_end(attempt, ended, self.stopping is not None)
        return ended is None

    def should_save(self, attempt: Attempt) -> bool:
        """Says whether the trial, or the sweep for its target, is to stop once a held adapter is stored."""
        trial = attempt.trial
        is_due = trial.id in self._waiting_stops or self._limits.target_reached(trial) is not None
        return trial.holds_best and is_due

    def stop(self, status: str, reason: str) -> None:
        self.stopping = self.stopping or (status, reason)

    def close(self) -> None:
        for trial_id in list(self._unwritten):
            self._write_cost(trial_id)
        for event in closing_events(self._state, *self._ending()):
            self._ledger.append(event)

    def _ending(self) -> tuple[str, str | None]:
        """Returns the sweep's status and its reason. At the deadline, a usable winner completes it."""
        if self.stopping is None:
            return "completed", self._generator.end_reason(self._state, self._limits.reason())
        if self.stopping != ("interrupted", reason := self._limits.budget.reason):
            return self.stopping
        if not self._unfinished() and self._kept_models.leave_as_they_are(reason):
            return "completed", reason
        return "interrupted", f"{reason}, and a job that the winner depends on had not ended"

    def _once_stored(self, trial: Trial, ended: Ended | None, may_stop: bool) -> Ended | None:
        """Delays a stop while the trial holds its best adapter, since a stopped trial can still win."""
        if ended and ended.outcome == "stopped_early" and trial.holds_best:
            seconds = min(SECONDS_TO_STORE, self._limits.budget.grace_seconds / 2)
            self._waiting_stops.setdefault(trial.id, (ended, time.monotonic() + seconds))
            ended = None
        if trial.id not in self._waiting_stops:
            return ended
        stop, deadline = self._waiting_stops[trial.id]
        if ended is None and (time.monotonic() < deadline if trial.holds_best else not may_stop):
            return None
        del self._waiting_stops[trial.id]
        # A lost worker is not restarted only to be stopped.
        return ended if ended and ended.fault in (None, *SWEEP_FAULTS) else stop

    def _next_trial(self) -> Trial | None:
        if reason := self._limits.reason():
            self._queue = deque(trial for trial in self._queue if trial.is_retrained)
            for trial in self._unfinished():
                if not (trial.is_running or trial.is_retrained):
                    self._finish(trial, Ended("stopped_early", reason))
            return self._queue.popleft() if self._queue else None
        if not self._queue and (created := self._generator.next(self._state)):
            self._append(created)
            return self._state.trials[created.trial]
        if not self._queue and not self._running and self._unfinished():
            self._start_next_round()
        return self._queue.popleft() if self._queue else None

    def _next_to_retrain(self) -> Trial | None:
        if self._running or not (reset := self._kept_models.next_reset()):
            return None
        self._append(reset)
        return self._state.trials[reset.trial]

    def _start_next_round(self) -> None:
        for each in self._scheduler.on_round_end(
            self._state, self._config.parameters, self._config.search.seed
        ):
            self._artifacts.copy_checkpoint(each.donor, each.trial)
            params = self._loaded.with_links(each.params)
            self._append(events.TrialMutated(each.trial.id, each.donor.id, params))
        self._ledger.append(events.RoundStarted(self._state.round + 1))
        self._queue.extend(self._unfinished())

    def _unfinished(self) -> list[Trial]:
        return [trial for trial in self._state.trials.values() if not trial.is_finished]

    def _replay(self) -> None:
        """Gives the search and the pruner the ledger's events in order, as if they had just happened."""
        past, stops = SweepState(), {}
        for event in in_paths_of(Place.of(self._state), read_events(self._ledger.path)):
            past.apply(event)
            if isinstance(event, events.TrialEvent) and (reason := self._observe(past, event)):
                stops[event.trial] = reason
        for trial_id, reason in stops.items():
            if not self._state.trials[trial_id].is_finished:  # the driver died before it could say so
                self._finish(self._state.trials[trial_id], Ended("stopped_early", reason))

    def _observe(self, state: SweepState, event: events.TrialEvent) -> str | None:
        """Shows an event to the searcher and the scheduler. Returns the reason to stop its trial, if any."""
        trial = state.trials[event.trial]
        if trial.repeat_of is not None or trial.is_retrained:  # It needs a whole run, and is no new setting.
            return None
        self._searcher.observe(trial, event)
        self._pruner.forget_void_scores(trial)
        self._unverified_pruner.forget_void_scores(trial)
        if isinstance(event, events.Reported) and isinstance(event.record, Evaluated):
            pruner = self._unverified_pruner if trial.is_unverified else self._pruner
            return pruner.reason_to_stop(trial, event.record)
        return None

    def _append(self, event: events.TrialEvent) -> str | None:
        self._ledger.append(event)
        return self._observe(self._state, event)

    def _write(self, trial: Trial, record: Record) -> Ended | None:
        if isinstance(record, DeviceUsed):
            self._limits.add_cost(record.seconds)
            used = self._unwritten[trial.id] = self._unwritten.get(trial.id, DeviceUsed(0)) + record
            if used.seconds >= DEVICE_SECONDS_A_LINE:
                self._write_cost(trial.id)
            return None
        if isinstance(record, Unread):
            record = self._check_swept_keys(trial, record)
            if not record.advice:
                return None
        elif isinstance(record, Rejected):
            reason = self._loaded.redact(record.reason)
            # If the code that scored it is gone, a difference need not come from the saved weights.
            is_excused = record.depends_on_code and set(trial.codes) - {self._state.inputs.get("code")}
            record = Caveat(f"with the changed code, {reason}") if is_excused else Rejected(reason)
        elif isinstance(record, Caveat | Notice):
            record = type(record)(self._loaded.redact(record.text))
        stop = self._append(events.Reported(trial.id, record))
        self._limits.check_target(trial)
        return None if stop is None else Ended("stopped_early", stop)

    def _write_cost(self, trial_id: str) -> None:
        if used := self._unwritten.pop(trial_id, None):
            self._append(events.Reported(trial_id, used))

    def _check_swept_keys(self, trial: Trial, unread: Unread) -> Unread:
        """Narrows the record to the swept keys, and fails the sweep if no trial can read one of them."""
        swept = [key for key, space in self._loaded.swept.items() if count(space) > 1]
        # A key in another's `when` or `from` has its effect through that one.
        deciding = {key for space in self._config.parameters.values() for key in space.when}
        deciding |= {link.source for link in self._loaded.links.values()}
        keys = [key for key in swept if key in trial.params and key in unread.advice and key not in deciding]
        # The value of another swept key may lead the script to a key that its code names.
        has_other_paths = any(key not in keys for key in swept)
        for key in keys:
            if not (has_other_paths and key in unread.named):
                problem = f"it is swept, but {self._config.task} never reads it. {unread.advice[key]}"
                self.stop("failed", str(self._loaded.error(key, problem)))
        return Unread({key: unread.advice[key] for key in keys}, [key for key in keys if key in unread.named])

    def _end_training(self, trial: Trial, ended: Ended) -> None:
        config = self._config
        ended = replace(ended, cause=ended.cause and self._loaded.redact(ended.cause))
        if self.stopping and (ended.fault or ended.outcome == "interrupted"):
            self._finish(trial, Ended("interrupted", self.stopping[1]))
            return
        if ended.outcome == "interrupted":  # it has come to the end of the round
            self._append(events.TrialPaused(trial.id, self._state.round))
            return
        decision = retry_or_end(trial, ended, 1 + len(config.resources.tiers), config.recovery.max_restarts)
        if isinstance(decision, events.TrialRequeued):
            self._append(decision)
            self._queue.append(trial)
            return
        self._finish(trial, decision)
        if decision.fault in SWEEP_FAULTS:
            self.stop("interrupted", decision.reason or "")
        elif decision.outcome == "failed" and (error := shared_error(self._state.trials.values())):
            self.stop("failed", f"the first trials all failed with the same error: {error}")

    def _finish(self, trial: Trial, ended: Ended) -> None:
        reason = ended.reason and self._loaded.redact(ended.reason)
        self._append(events.TrialEnded(trial.id, ended.outcome, reason))
        if trial.is_finished:
            self._artifacts.clean_up(trial, self._state)
        if trial.is_finished and trial.is_retrained:
            self._limits.review_target()
