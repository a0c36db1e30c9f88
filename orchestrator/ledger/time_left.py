"""Reads from a running sweep's ledger when each trial last made progress, and how long the rest may take."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from orchestrator.ledger import events
from orchestrator.ledger.state import SweepState, Trial
from trials.records import DeviceUsed, Progress


@dataclass
class _Timing:
    last_progress: float | None = None
    launched: float = 0
    seconds: float = 0  # of its attempts that have ended
    # The time and the fraction done, at this attempt's first and latest report of a step.
    first: tuple[float, float] | None = None
    latest: tuple[float, float] | None = None

    def take(self, event: events.TrialEvent, was_running: bool) -> None:
        match event:
            case events.TrialLaunched():
                self.launched, self.first, self.latest = event.time, None, None
            case events.Reported(record=record) if not isinstance(record, DeviceUsed):
                self.last_progress = event.time
                if isinstance(record, Progress) and record.optimizer_steps:
                    self.latest = event.time, record.fraction_done
                    is_new_start = self.first is None or record.fraction_done < self.first[1]
                    self.first = self.latest if is_new_start else self.first
            case events.TrialEnded() | events.TrialRequeued() | events.TrialPaused() if was_running:
                self.seconds += max(0, (self.last_progress or 0) - self.launched)

    def seconds_left(self) -> float | None:
        if self.first is None or self.latest is None or self.latest[1] <= self.first[1]:
            return None
        (began, done_then), (ended, done) = self.first, self.latest
        return max(0, 1 - done) * (ended - began) / (done - done_then)


def progress_of(history: Iterable[events.Event], now: float) -> dict[str, Any]:
    """Returns what `status` adds to a running sweep's summary. An unknown time is None."""
    state, timings, last_time = SweepState(), defaultdict[str, _Timing](_Timing), now
    for event in history:
        if isinstance(event, events.TrialEvent):
            trial = state.trials.get(event.trial)
            timings[event.trial].take(event, was_running=trial is not None and trial.is_running)
        state.apply(event)
        last_time = event.time
    minutes = state.config["search"]["max_minutes"]
    budget = max(0, minutes * 60 - state.seconds - max(0, now - last_time)) if minutes else None
    return {
        "seconds_left": _at_most(_search_seconds_left(state, timings, now), budget),
        "budget_seconds_left": _at_most(budget, None),
        "trials": [_of_trial(trial, timings[trial.id], now, budget) for trial in state.trials.values()],
    }


def _of_trial(trial: Trial, timing: _Timing, now: float, budget: float | None) -> dict[str, Any]:
    last = timing.last_progress
    return {
        "is_running": trial.is_running,
        "fraction_done": trial.fraction_done,
        "last_progress": last and datetime.fromtimestamp(last, UTC).isoformat(timespec="seconds"),
        "seconds_since_progress": last and round(max(0, now - last)),
        "seconds_left": _at_most(timing.seconds_left(), budget) if trial.is_running else None,
    }


def _search_seconds_left(state: SweepState, timings: dict[str, _Timing], now: float) -> float | None:
    """Takes the trials to come to be as long as those so far, with as many at a time as now."""
    trials, search = list(state.trials.values()), state.config["search"]
    running = [timings[trial.id] for trial in trials if trial.is_running]
    lengths = [timings[each.id].seconds for each in trials if each.is_finished and not each.reused_from] or [
        each.seconds + now - each.launched + rest for each in running if (rest := each.seconds_left())
    ]
    if not (running and lengths):
        return None
    usual = statistics.fmean(lengths)
    left = [
        max(0, usual - (now - each.launched)) if (own := each.seconds_left()) is None else own
        for each in running
    ]
    reruns = search["finalists"] * (search["finalist_seeds"] - 1)
    to_come: float = max(0, search["max_trials"] - state.sampled_count)
    to_come += max(0, reruns - sum(trial.repeat_of is not None for trial in trials))
    to_come += sum(1 - each.fraction_done for each in trials if not (each.is_finished or each.is_running))
    return max(*left, (sum(left) + to_come * usual) / len(running))


def _at_most(seconds: float | None, limit: float | None) -> int | None:
    return None if seconds is None else round(min(seconds, math.inf if limit is None else limit))
