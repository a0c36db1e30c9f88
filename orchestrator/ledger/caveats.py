"""Finds what a careful reader should know before trusting a sweep's winner."""

import math
import statistics

from orchestrator.config.schema.search_space import Params, Range, extremes
from orchestrator.ledger.state import SweepState, Trial

EDGE_SHARE = 0.05
CONFIDENCE = 0.95
MAX_TRIALS_NAMED = 20
UNCHECKED = "the time was up before the winner's saved model was checked and tested. A resume does that"


def caveats(state: SweepState) -> list[str]:
    ranking = state.ranking()
    if not ranking:
        return []
    noise = _noise(state, *ranking[:2]) if len(ranking) > 1 else None
    unstable = [
        f"trial {trial.id} diverged with {trial.diverged_seeds} of its {len(trial.repeats) + 1} seeds"
        for trial in ranking
        if trial.diverged_seeds
    ]
    winner, trials, unread = ranking[0], list(state.trials.values()), _never_read(state)
    reported = dict.fromkeys(text for trial in trials for text in trial.caveats)
    return [
        *([UNCHECKED] if state.is_winner_unchecked else []),
        *(f"trial {trial.id} failed: {trial.reason}" for trial in trials if trial.is_rejected),
        *(f"{_names([each for each in trials if text in each.caveats])}: {text}" for text in reported),
        *_splitting(trials),
        *_code_changes(state),
        *_retraining(trials),
        *(
            f"no trial read {key}, so its values had no effect. {each}".strip(". ")
            for key, each in unread.items()
        ),
        *unstable,
        *([noise] if noise else []),
        *_edges(state, {key: value for key, value in winner.params.items() if key not in unread}),
    ]


def trial_caveats(trial: Trial) -> list[str]:
    return [*trial.caveats, *_splitting([trial])]


def _splitting(trials: list[Trial]) -> list[str]:
    scored = [trial for trial in trials if trial.score is not None]
    kinds = {
        "unverified: batches were split, and it could not be checked that this leaves the loss unchanged. "
        "Such a score may be false, and ranks below all verified ones": [
            trial for trial in scored if trial.is_unverified
        ],
        "approximate: batches were split although that changes the loss, so other memory gives another "
        "result": [trial for trial in scored if trial.exactness == "approximate"],
    }
    return [
        f"{_names(some)} {'is' if len(some) == 1 else 'are'} {text}" for text, some in kinds.items() if some
    ]


def _code_changes(state: SweepState) -> list[str]:
    if len(state.codes) < 2:
        return []
    trials = list(state.trials.values())
    uses = (
        f"{_names([each for each in trials if code in each.codes])} ran with {code}" for code in state.codes
    )
    return [f"the code changed during the sweep, so scores may not compare: {', and '.join(uses)}"]


def _retraining(trials: list[Trial]) -> list[str]:
    return [
        f"trial {trial.id} was trained again for its model, and "
        + (
            f"scored {trial.score:.6g}"
            if trial.outcome == "completed" and trial.score is not None
            else f"ended as {trial.outcome}"
        )
        + f", where {earlier.reused_from} had scored {earlier.score:.6g}"
        for trial in trials
        if (earlier := trial.earlier) and trial.is_finished and earlier.score is not None
        if trial.outcome != "completed" or not math.isclose(trial.score or 0, earlier.score, rel_tol=1e-5)
    ]


def _never_read(state: SweepState) -> dict[str, str]:
    """Returns the swept keys that no completed trial has read, with advice."""
    completed = [trial for trial in list(state.trials.values()) if trial.outcome == "completed"]
    read = {key for trial in completed for key in trial.params if key not in trial.unread}
    return {key: advice for trial in completed for key, advice in trial.unread.items() if key not in read}


def _names(trials: list[Trial]) -> str:
    if len(trials) < 2:
        return f"trial {trials[0].id}" if trials else "no trial"
    more = f" and {len(trials) - MAX_TRIALS_NAMED} more" if len(trials) > MAX_TRIALS_NAMED else ""
    return f"trials {', '.join(trial.id for trial in trials[:MAX_TRIALS_NAMED])}{more}"


def _noise(state: SweepState, winner: Trial, second: Trial) -> str | None:
    rows = state.validation_rows
    if winner.is_unverified != second.is_unverified:  # Their scores did not decide their order.
        return None
    if winner.mean_score is not None and second.mean_score is not None:
        gap = abs(winner.mean_score - second.mean_score)
        margin, source = _margin_between(winner.seed_scores, second.seed_scores), "between seeds"
    elif rows and state.config["metric"]["name"] == "accuracy" and 0 <= (best := winner.score or 0) <= 1:
        gap = abs(best - (second.score or 0))
        # One standard error of one score, since both trials were scored on the same rows.
        margin, source = math.sqrt(best * (1 - best) / rows), f"of {rows:,} validation rows"
    else:
        return None
    if gap > margin:
        return None
    return f"the lead of {gap:.2g} over trial {second.id} is within the noise {source} ({margin:.2g})"


def _margin_between(*samples: list[float]) -> float:
    """Uses Student's t, since with three seeds each, two standard errors would be too few."""
    from scipy.special import stdtrit  # slow to import, and rarely needed

    errors = stdtrit(sum(len(each) - 1 for each in samples), (1 + CONFIDENCE) / 2)
    return float(errors) * math.sqrt(sum(statistics.variance(each) / len(each) for each in samples))


def _edges(state: SweepState, params: Params) -> list[str]:
    found = []
    for key, value in params.items():
        space = state.config["parameters"].get(key, {})
        listed = space.get("values", [])
        if "min" in space:
            low, high = extremes(Range(space["min"], space["max"], step=space.get("step")))
            scale = math.log if space["log"] else float
            place = (scale(value) - scale(low)) / (scale(high) - scale(low))
        # Of two values, the winner is always at an edge.
        elif (
            len(listed) > 2
            and all(type(each) in (int, float) for each in listed)
            and not key.endswith("seed")
        ):
            low, high = min(listed), max(listed)
            place = 0 if value == low else 1 if value == high else 0.5
        else:
            continue
        if place >= 1 - EDGE_SHARE or (place <= EDGE_SHARE and low != 0):
            side, bound = ("upper", high) if place > 0.5 else ("lower", low)
            found.append(
                f"the winner's {key} is at the {side} edge of its range ({bound:g}), so try a wider one"
            )
    return found
