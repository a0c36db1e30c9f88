"""Gives the reasons for which a sweep stops its running trials, and starts no more."""

import time

from orchestrator.config.schema.sections import SweepConfig
from orchestrator.ledger.state import RANKED_OUTCOMES, SweepState, Trial
from orchestrator.schedulers.time_budget import TimeBudget


class StopConditions:
    """Watches the target, the minutes and the device-hours. All three are counted over resumes."""

    def __init__(self, config: SweepConfig, state: SweepState) -> None:
        self._search = config.search
        self.budget = TimeBudget(config.search.max_minutes)
        self._target = config.metric.target
        self._state = state
        self._clock_started = time.monotonic() - state.seconds
        self._device_seconds = sum(each.device_seconds or 0 for each in state.trials.values())
        self.review_target()

    def review_target(self) -> None:
        """Goes by the scores as they are now, since a reused trial that is trained again gets another."""
        self._reached = next(filter(None, map(self.target_reached, self._state.trials.values())), None)

    def reason(self) -> str | None:
        hours = self._search.max_device_hours
        if self._reached:
            return self._reached
        if time.monotonic() - self._clock_started >= self.budget.seconds:
            return self.budget.reason
        if hours and self._device_seconds >= hours * 3600:
            return f"the sweep's {hours:g} device-hours are used up"
        return None

    def add_cost(self, device_seconds: float) -> None:
        self._device_seconds += device_seconds

    def check_target(self, trial: Trial) -> None:
        if not trial.holds_best:
            self._reached = self._reached or self.target_reached(trial)

    def target_reached(self, trial: Trial) -> str | None:
        target, key = self._target, self._state.sort_key
        if target is None or trial.score is None or trial.is_unverified:
            return None
        can_win = not trial.is_finished or trial.outcome in RANKED_OUTCOMES
        is_reached = can_win and key(trial.score) <= key(target)
        return f"trial {trial.id} reached the target of {target:g}" if is_reached else None
