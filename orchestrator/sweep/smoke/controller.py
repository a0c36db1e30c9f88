"""Hands out the smoke tests, and retries each as its trial would be retried."""

import time
from collections import deque
from collections.abc import Mapping, Sequence

from orchestrator.config.schema.search_space import Params
from orchestrator.ledger.events import TrialRequeued
from orchestrator.ledger.state import Attempt, Trial
from orchestrator.schedulers.retry_policy import retry_or_end
from trials.records import SWEEP_FAULTS, Ended, Notice, Record
from trials.training.smoke.rows import MAX_EXTREMES

OUT_OF_TIME = "the smoke test ran out of time"


class SmokeController:
    """Gives up on what has not ended `seconds` after the first test began to run."""

    def __init__(self, settings: Mapping[str, Params], tiers: int, max_restarts: int, seconds: float) -> None:
        self._queue = deque(Trial(name, each, batch_size=MAX_EXTREMES) for name, each in settings.items())
        self._tiers = tiers
        self._max_restarts = max_restarts
        self._seconds = seconds
        self._began: float | None = None
        self.results = dict.fromkeys(settings, Ended("interrupted", OUT_OF_TIME))
        self.stopping: tuple[str, str] | None = None

    def next_attempt(self) -> Attempt | None:
        if not self._queue or self.stopping or self._is_out_of_time():
            return None
        return Attempt(self._queue.popleft(), "smoke")

    def stop(self, status: str, reason: str) -> None:
        self.stopping = status, reason

    def on_records(self, attempt: Attempt, records: Sequence[Record]) -> bool:
        self._began = self._began or time.monotonic()
        for record in records:
            if isinstance(record, Notice):
                self.results[attempt.trial.id] = Ended("interrupted", f"{OUT_OF_TIME}, and {record.text}")
            elif isinstance(record, Ended):
                self._end(attempt.trial, record)
                return False
        return not (self.stopping or self._is_out_of_time())

    def _end(self, trial: Trial, ended: Ended) -> None:
        if ended.stacks:  # A hang need not recur, and a trial that meets it is restarted.
            ended = Ended("interrupted", ended.cause)
        decision = retry_or_end(trial, ended, self._tiers, self._max_restarts)
        if isinstance(decision, TrialRequeued):
            trial.tier, trial.restarts = decision.tier, decision.restarts
            trial.max_micro_batch = decision.max_micro_batch
            self._queue.append(trial)
        else:
            self.results[trial.id] = decision
            if decision.fault in SWEEP_FAULTS:  # The others would end in the same way.
                self.results |= {each.id: decision for each in self._queue}
                self._queue.clear()

    def _is_out_of_time(self) -> bool:
        return self._began is not None and time.monotonic() - self._began > self._seconds
