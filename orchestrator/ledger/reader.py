"""Reads a sweep from outside, while its driver may be running, ended or dead."""

import time
from typing import Any

from orchestrator.ledger.event_log import read_events, read_state
from orchestrator.ledger.events import Event, SweepEnded, TrialEnded
from orchestrator.ledger.state import SweepState
from orchestrator.ledger.summary import summarise
from orchestrator.ledger.sweep_dir import SweepFolder
from orchestrator.ledger.time_left import progress_of
from trials.errors import InputError

DRIVER_DIED = "the sweep's process was killed"


def current_state(folder: SweepFolder) -> SweepState:
    is_in_use = folder.is_in_use()  # asked first: a driver that ends in between has then said so
    state = read_state(folder.ledger)
    if not state.config:
        raise InputError(
            f"{folder.ledger} is missing, or lacks its first line. Restore it, or delete its folder"
        )
    if state.status == "running" and not is_in_use:
        for event in closing_events(state, "interrupted", DRIVER_DIED):
            state.apply(event)
    return state


def current_summary(folder: SweepFolder) -> dict[str, Any]:
    return summarise(current_state(folder), folder)


def current_status(folder: SweepFolder) -> dict[str, Any]:
    """Returns the summary. While the sweep runs, it also has the last progress and the time left."""
    summary = current_summary(folder)
    if summary["status"] != "running":
        return summary
    progress = progress_of((event for event, _ in read_events(folder.ledger)), time.time())
    # A trial may have been created in between.
    trials = [own | more for own, more in zip(summary["trials"], progress["trials"], strict=False)]
    return summary | progress | {"trials": trials}


def closing_events(state: SweepState, status: str, reason: str | None) -> list[Event]:
    unended = (trial for trial in state.trials.values() if trial.outcome is None)
    return [*(TrialEnded(each.id, "interrupted", reason) for each in unended), SweepEnded(status, reason)]
