"""Gives the reasons for which a sweep ends before its last trial."""

from orchestrator.ledger.state import RANKED_OUTCOMES, SweepState, Trial


def time_is_up(minutes: float | None, seconds: float) -> str | None:
    return f"the sweep's {minutes:g} minutes are up" if minutes and seconds >= minutes * 60 else None


def target_reached(target: float | None, state: SweepState, trial: Trial) -> str | None:
    if target is None or trial.score is None or (trial.is_finished and trial.outcome not in RANKED_OUTCOMES):
        return None
    is_reached = not trial.is_unverified and state.sort_key(trial.score) <= state.sort_key(target)
    return f"trial {trial.id} reached the target of {target:g}" if is_reached else None
