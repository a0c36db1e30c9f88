"""The two reasons for which a sweep ends before its last trial."""

from orchestrator.config.schema.sections import SweepConfig
from orchestrator.ledger.state import RANKED_OUTCOMES, SweepState, Trial


def time_is_up(config: SweepConfig, seconds: float) -> str | None:
    minutes = config.search.max_minutes
    return f"the sweep's {minutes:g} minutes are up" if minutes and seconds >= minutes * 60 else None


def target_reached(config: SweepConfig, state: SweepState, trial: Trial) -> str | None:
    target = config.metric.target
    if target is None or trial.score is None or (trial.is_finished and trial.outcome not in RANKED_OUTCOMES):
        return None
    is_reached = state.sort_key(trial.score) <= state.sort_key(target)
    return f"trial {trial.id} reached the target of {target:g}" if is_reached else None
