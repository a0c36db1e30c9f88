"""Charts which swept keys set the best trials apart, by Optuna's PED-ANOVA."""

import json
from typing import Any

from orchestrator.ledger.state import SweepState, Trial
from orchestrator.report.formatting import param_names
from orchestrator.report.page.charts.figures import ACCENT, Chart, axis, figure, literal

MIN_TRIALS = 8
# Optuna compares the best tenth with all, and advises at least five trials among the best.
BEST_SHARE, MIN_BEST, LARGEST_BEST_SHARE = 0.1, 5, 0.35
STEADY_TRIALS = 30
MAX_BARS = 12


def importance_chart(state: SweepState) -> Chart:
    name, title = "importance", "Parameter importance"
    # A mutated trial's score does not come from its last values alone.
    trials = [trial for trial in state.by_own_score() if not trial.is_mutated]
    if reason := _why_no_chart(state, trials):
        return Chart(name, title, reason, None)
    shares = dict(list(importances(state, trials).items())[:MAX_BARS])
    bars = {
        "type": "bar",
        "orientation": "h",
        "x": list(shares.values()),
        "y": list(range(len(shares))),
        "text": [f"{share:.0%}" for share in shares.values()],
        "textposition": "outside",
        "cliponaxis": False,
        "hovertext": [literal(key) for key in shares],
        "hoverinfo": "text",
        "marker": {"color": ACCENT},
        "width": 0.55,
    }
    labels = [literal(label, 28) for label in param_names(shares).values()]
    x = axis("share", range=[0, 1.12], tickformat=".0%", dtick=0.25)
    ticks = {"tickvals": bars["y"], "ticktext": labels, "ticklabelstandoff": 6}
    y = axis("", autorange="reversed", showgrid=False, **ticks)
    caption = f"What sets the best of {len(trials):,} scored trials apart, by Optuna's PED-ANOVA."
    caption += " With so few it is a rough guide." if len(trials) < STEADY_TRIALS else ""
    return Chart(name, title, caption, figure([bars], x, y, showlegend=False))


def _why_no_chart(state: SweepState, trials: list[Trial]) -> str | None:
    if len(trials) < MIN_TRIALS:
        return (
            f"Too few trials to say. It takes {MIN_TRIALS} that ended with a score and were not mutated, "
            f"and this sweep has {len(trials)}."
        )
    if len(varied_keys(state, trials)) < 2:
        return "Fewer than two parameters vary among the scored trials, so there is nothing to weigh."
    if trials[int(_best_share(trials) * len(trials))].score == trials[-1].score:
        return "Most trials have the same score, so nothing sets the best apart."
    return None


def importances(state: SweepState, trials: list[Trial]) -> dict[str, float]:
    """Returns each key's share, largest first. The shares add up to 1."""
    import optuna

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    values: dict[str, dict[str, Any]] = {trial.id: {} for trial in trials}
    distributions = {}
    for key in varied_keys(state, trials):
        given = {trial.id: trial.params[key] for trial in trials if key in trial.params}
        distributions[key], taken = _distribution(state.config["parameters"][key], list(given.values()))
        for trial_id, value in zip(given, taken, strict=True):
            values[trial_id][key] = value
    study = optuna.create_study(direction=state.goal)
    for trial in trials:
        own = {key: distributions[key] for key in values[trial.id]}
        study.add_trial(optuna.create_trial(params=values[trial.id], distributions=own, value=trial.score))
    evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=_best_share(trials))
    return optuna.importance.get_param_importances(study, evaluator=evaluator)


def _best_share(trials: list[Trial]) -> float:
    return min(max(BEST_SHARE, MIN_BEST / len(trials)), LARGEST_BEST_SHARE)


def varied_keys(state: SweepState, trials: list[Trial]) -> list[str]:
    """Lists the keys that differ among the trials. A linked key only follows another, and is left out."""
    seen: dict[str, set[str]] = {}
    for trial in trials:
        for key, value in trial.params.items():
            seen.setdefault(key, set()).add(identity(value))
    free = (key for key, space in state.config["parameters"].items() if "from" not in space)
    return [key for key in free if len(seen.get(key, ())) > 1]


def _distribution(space: dict[str, Any], values: list[Any]) -> tuple[Any, list[Any]]:
    from optuna.distributions import CategoricalDistribution, FloatDistribution

    if "min" in space:
        return FloatDistribution(space["min"], space["max"], log=space["log"]), values
    identities = list(map(identity, values))  # Optuna takes no lists or mappings as values.
    return CategoricalDistribution(sorted(set(identities))), identities


def identity(value: Any) -> str:
    return json.dumps(value, sort_keys=True)
