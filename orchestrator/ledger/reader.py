"""Reads a sweep from outside, while its driver may be running, ended or dead."""

from typing import Any

from orchestrator.ledger.event_log import read_state
from orchestrator.ledger.events import Event, SweepEnded, TrialEnded
from orchestrator.ledger.state import SweepState
from orchestrator.ledger.summary import summarise
from orchestrator.ledger.sweep_dir import SweepFolder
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


def closing_events(state: SweepState, status: str, reason: str | None) -> list[Event]:
    unended = (trial for trial in state.trials.values() if trial.outcome is None)
    return [*(TrialEnded(each.id, "interrupted", reason) for each in unended), SweepEnded(status, reason)]
