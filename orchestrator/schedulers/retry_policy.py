"""Decides whether a trial is retried when one of its attempts ends."""

from collections.abc import Iterable
from dataclasses import replace

from orchestrator.ledger.events import TrialRequeued
from orchestrator.ledger.state import Trial
from trials.records import SWEEP_FAULTS, Ended

FAILURES_THAT_STOP_A_SWEEP = 3


def retry_or_end(trial: Trial, ended: Ended, tiers: int, max_restarts: int) -> TrialRequeued | Ended:
    """Returns how to retry the trial, or else its final outcome."""
    if ended.fault in SWEEP_FAULTS:
        return Ended("interrupted", ended.reason, ended.fault)
    if ended.fault == "share":  # Each leads to less sharing, so these do not use up the restarts.
        return TrialRequeued(trial.id, str(ended.reason), trial.tier, trial.restarts, trial.max_micro_batch)
    if ended.fault == "memory":
        # Halving bounds these retries, so they do not use up the restarts.
        sizes = (trial.max_micro_batch, trial.settled_batch_size, trial.batch_size)
        rows = min((size for size in sizes if size), default=0)
        if rows > 1:
            reason = f"{ended.reason}. It restarts with micro-batches of at most {rows // 2} rows"
            return TrialRequeued(trial.id, reason, trial.tier, trial.restarts, rows // 2)
        if rows == 1:
            cause = f"{ended.reason}, even with micro-batches of one row"
            ended = Ended("collapsed", cause, advice="Use a larger node")
    if ended.fault is not None:
        if trial.restarts >= max_restarts:
            return Ended("failed", f"{ended.reason}, after {trial.restarts} restarts (recovery.max_restarts)")
        reason = f"{ended.reason}. Restart {trial.restarts + 1} of at most {max_restarts}"
        return TrialRequeued(trial.id, reason, trial.tier, trial.restarts + 1, trial.max_micro_batch)
    if ended.outcome == "collapsed" and trial.tier + 1 < tiers:
        moved = replace(ended, advice=f"It moves up to tier {trial.tier + 1}")
        return TrialRequeued(trial.id, str(moved.reason), trial.tier + 1, trial.restarts, None)
    return ended


def shared_error(trials: Iterable[Trial]) -> str | None:
    """Returns the error with which the sweep's first few trials all failed, if no trial has a score."""
    reasons = []
    for trial in trials:
        if trial.score is not None or (trial.is_finished and trial.outcome != "failed"):
            return None
        if trial.is_finished:
            reasons.append(trial.reason)
    return reasons[0] if len(reasons) == FAILURES_THAT_STOP_A_SWEEP and len(set(reasons)) == 1 else None
