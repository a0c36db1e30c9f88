"""Decides what follows when a trial's attempt ends."""

from collections.abc import Iterable
from dataclasses import dataclass

from orchestrator.ledger.state import Trial
from trials.records import Ended

FAILURES_THAT_STOP_A_SWEEP = 3


@dataclass(frozen=True)
class Retry:
    reason: str
    tier: int
    restarts: int
    max_micro_batch: int | None


def retry_or_end(trial: Trial, ended: Ended, tiers: int, max_restarts: int) -> Retry | Ended:
    """Another attempt, or the trial's own ending."""
    if ended.fault == "storage":
        return Ended("interrupted", ended.reason, "storage")
    if ended.fault == "memory":
        # Halving bounds these retries, so they do not use up the restarts.
        sizes = (trial.max_micro_batch, trial.settled_batch_size, trial.batch_size)
        rows = min((size for size in sizes if size), default=0)
        if rows > 1:
            reason = f"{ended.reason}. It restarts with passes of at most {rows // 2} rows"
            return Retry(reason, trial.tier, trial.restarts, rows // 2)
        if rows == 1:
            ended = Ended("collapsed", f"{ended.reason}, even with passes of one row. Use a larger node")
    if ended.fault is not None:
        if trial.restarts >= max_restarts:
            return Ended("failed", f"{ended.reason}, after {trial.restarts} restarts (recovery.max_restarts)")
        reason = f"{ended.reason}. Restart {trial.restarts + 1} of at most {max_restarts}"
        return Retry(reason, trial.tier, trial.restarts + 1, trial.max_micro_batch)
    if ended.outcome == "collapsed" and trial.tier + 1 < tiers:
        finding = (ended.reason or "").partition(". ")[0]
        return Retry(f"{finding}. It moves up to tier {trial.tier + 1}", trial.tier + 1, trial.restarts, None)
    return ended


def shared_error(trials: Iterable[Trial]) -> str | None:
    """The error with which the sweep's first few trials have all failed, if no trial has got a score."""
    reasons = []
    for trial in trials:
        if trial.score is not None or (trial.is_finished and trial.outcome != "failed"):
            return None
        if trial.is_finished:
            reasons.append(trial.reason)
    return reasons[0] if len(reasons) == FAILURES_THAT_STOP_A_SWEEP and len(set(reasons)) == 1 else None
