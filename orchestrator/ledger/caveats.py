"""Finds what a careful reader should know before trusting a sweep's winner."""

import math
import statistics

from orchestrator.config.schema.search_space import Range, extremes
from orchestrator.ledger.state import SweepState, Trial

EDGE_SHARE = 0.05
CONFIDENCE = 0.95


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
    return unstable + ([noise] if noise else []) + _edges(state, ranking[0])


def _noise(state: SweepState, winner: Trial, second: Trial) -> str | None:
    rows = state.validation_rows
    if winner.mean_score is not None and second.mean_score is not None:
        gap = abs(winner.mean_score - second.mean_score)
        margin, source = _margin_between(winner.seed_scores, second.seed_scores), "between seeds"
    elif rows and state.config["metric"]["name"] == "accuracy":
        best = winner.score or 0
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


def _edges(state: SweepState, winner: Trial) -> list[str]:
    found = []
    for key, value in winner.params.items():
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
