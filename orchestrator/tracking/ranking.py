"""Shows a sweep's ranking on its trials' runs: their order, the winner, seed reruns and reused trials.

Beside its charts, MLflow's UI shows only each run's name and colour, so those carry the marks.
"""

import re
import time
from collections.abc import Callable

from orchestrator.ledger.state import SweepState, Trial
from orchestrator.tracking.store import Store

# Sorting by `score` would not give the ranking where there are ties, finalists or unverified trials.
RANK_ORDER = "rank_order"
STAR = "★"
WINNER_COLOUR = "#e6a800"


def mark_runs(
    store: Store, experiment_id: str, state: SweepState, on_write: Callable[[], object] = bool
) -> None:
    """Brings the runs' marks up to date, and writes only those that differ."""
    trials = {trial.run_id: trial for trial in list(state.trials.values()) if trial.run_id}
    if not trials:
        return
    winner, title = state.winner(), "winner" if state.status == "completed" else "leader"
    # While the sweep runs, each new score would move the places of half the other runs.
    places = rank_order(state) if state.status != "running" else {}
    for run in store.child_runs(experiment_id, str(state.run_id)):
        if (trial := trials.get(run.id)) is None:
            continue
        name, tags = marked_name(run.name, trial, title if trial is winner else None), {}
        if name != run.name:
            tags["mlflow.runName"] = name
        if (STAR in name) != (STAR in run.name):  # The UI takes an empty colour for none.
            tags["mlflow.runColor"] = WINNER_COLOUR if trial is winner else ""
        place = places.get(trial.id)
        is_moved = place not in (None, run.metrics.get(RANK_ORDER))
        # Of the values at one step, MLflow shows the latest.
        metrics = [(RANK_ORDER, place, int(time.time() * 1000), 0)] if is_moved else []
        if metrics or tags:
            store.log_batch(run.id, metrics, {}, tags)
            on_write()


def rank_order(state: SweepState) -> dict[str, int]:
    """Returns each trial's rank. Seed reruns count on from there, and then the trials that cannot win."""
    ranked = [trial.id for trial in state.ranking()]
    others = sorted(
        state.trials.values(),
        key=lambda trial: (trial.score is None, trial.repeat_of is None, state.sort_key(trial.score)),
    )
    order = dict.fromkeys([*ranked, *(trial.id for trial in others)])
    return {trial_id: place for place, trial_id in enumerate(order, start=1)}


def marked_name(name: str, trial: Trial, title: str | None = None) -> str:
    """Puts the marks after the trial's id, where a narrow column still shows them. The rest is kept."""
    marks = [trial.id, *([STAR, title] if title else [])]
    marks += [f"(rerun of {trial.repeat_of})"] if trial.repeat_of else []
    marks += ["(reused)"] if trial.reused_from else []
    rest = re.sub(rf"^{trial.id}( {STAR} \w+)?( \((rerun of \w+|reused)\))*( |$)", "", name)
    is_users_own = rest == name and marks == [trial.id]
    return name if is_users_own else " ".join([*marks, rest]).rstrip()
