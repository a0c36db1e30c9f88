"""Charts the learning curves by examples seen, so that every batch size shares the axis."""

import math
from typing import Any

from orchestrator.ledger.state import SweepState, Trial
from orchestrator.report.page.figures import ACCENT, Chart, axis, described, figure
from orchestrator.report.page.history import Curve, TrialCurves

LEADER_COLOURS = (ACCENT, "#e08a00", "#12876f", "#c2478f", "#7a5bd0")
# These keep the page of a large sweep small and quick to draw.
MAX_OTHERS, MAX_POINTS_OF_A_LEADER, MAX_POINTS_OF_OTHERS = 200, 400, 40
MAX_MARKED = 20


def learning_curves(state: SweepState, histories: dict[str, TrialCurves]) -> list[Chart]:
    ranked = {trial.id: trial for trial in state.ranking()}
    trials = [*ranked.values(), *(each for each in state.trials.values() if each.id not in ranked)]
    metric, direction = state.config["metric"]["name"], "higher" if state.goal == "maximize" else "lower"
    scores = {trial.id: histories[trial.id].scores for trial in trials}
    losses = {trial.id: histories[trial.id].losses for trial in trials}
    about_scores = f"On the validation data; {direction} is better."
    if all(len(curve) <= 1 for curve in scores.values()):
        about_scores += " Each trial was evaluated once: see training.eval_strategy and eval_steps."
    return [
        _chart("scores", f"Validation {metric}", metric, about_scores, trials, scores),
        _chart("losses", "Training loss", "loss", "The mean since the point before.", trials, losses),
    ]


def _chart(
    name: str, title: str, unit: str, caption: str, trials: list[Trial], curves: dict[str, Curve]
) -> Chart:
    drawn = [trial for trial in trials if any(math.isfinite(value) for _, value in curves[trial.id])]
    if not drawn:
        return Chart(name, title, "No trial has reported a finite value.", None)
    leaders = dict(zip((trial.id for trial in trials), LEADER_COLOURS, strict=False))
    others = [trial for trial in drawn if trial.id not in leaders]
    if len(others) > MAX_OTHERS:
        caption += f" Of the {len(others):,} other trials, {MAX_OTHERS} are drawn, from all ranks."
    traces = [
        _trace([trial], curves, MAX_POINTS_OF_A_LEADER, trial.id, leaders[trial.id], width=2.2)
        for trial in drawn
        if trial.id in leaders
    ]
    if others:
        shown = _thinned(others, MAX_OTHERS)
        traces.append(_trace(shown, curves, MAX_POINTS_OF_OTHERS, "others", "#b9c1cd", width=1))
    # The last trace is drawn on top, and the best comes first in the legend.
    traces = [trace | {"legendrank": place} for place, trace in enumerate(traces)][::-1]
    return Chart(name, title, caption, figure(traces, axis("examples seen", rangemode="tozero"), axis(unit)))


def _trace(
    trials: list[Trial], curves: dict[str, Curve], max_points: int, name: str, colour: str, width: float
) -> dict[str, Any]:
    points: list[tuple[int | None, float | None, str]] = []
    for trial in trials:
        text = described(trial)
        for examples, value in _thinned(curves[trial.id], max_points):
            points.append((examples, value if math.isfinite(value) else None, text))
        points.append((None, None, ""))  # The gap lets many trials share one trace.
    x, y, texts = zip(*points, strict=True)
    is_sparse = max(len(curves[trial.id]) for trial in trials) <= (MAX_MARKED if len(trials) < 30 else 1)
    return {
        "name": name,
        "x": x,
        "y": y,
        "text": texts,
        "mode": "lines+markers" if is_sparse else "lines",
        "line": {"color": colour, "width": width},
        "marker": {"size": 3 * width + 1},
        "hovertemplate": "%{text}<br>%{y:.4g} after %{x:,} examples<extra></extra>",
    }


def _thinned(items: list[Any], limit: int) -> list[Any]:
    """Returns at most `limit` evenly spaced items, including the first and the last."""
    if len(items) <= limit:
        return items
    return [items[round(place * (len(items) - 1) / (limit - 1))] for place in range(limit)]
