"""Charts the learning curves by examples seen, so that every batch size shares the axis."""

import math
from typing import Any

from orchestrator.ledger.state import SweepState, Trial
from orchestrator.report.page.charts.figures import (
    PALETTE,
    Chart,
    axis,
    colour_of,
    described,
    figure,
    literal,
    metric_of,
    thinned,
)
from orchestrator.report.page.history import Curve, SweepHistory, TrialCurves

LEADER_COLOURS = PALETTE[:5]
GREY = "#b9c1cd"
# These keep the page of a large sweep small and quick to draw.
MAX_OTHERS, MAX_POINTS_OF_A_LEADER, MAX_POINTS_OF_OTHERS = 200, 400, 40
MAX_MARKED = MAX_RERUNS = 20


def learning_curves(state: SweepState, histories: dict[str, TrialCurves]) -> list[Chart]:
    ranked = {trial.id: trial for trial in state.ranking()}
    trials = [*ranked.values(), *(each for each in state.trials.values() if each.id not in ranked)]
    metric, direction = metric_of(state), "higher" if state.goal == "maximize" else "lower"
    scores = {trial.id: histories[trial.id].scores for trial in trials}
    losses = {trial.id: histories[trial.id].losses for trial in trials}
    about_scores = f"On the validation data; {direction} is better."
    if all(len(curve) <= 1 for curve in scores.values()):
        about_scores += " Each trial was evaluated once: see training.eval_strategy and eval_steps."
    return [
        _chart("scores", f"Validation {metric}", metric, about_scores, trials, scores),
        _chart("losses", "Training loss", "loss", "The mean since the point before.", trials, losses),
    ]


def winners_curves(name: str, sweeps: dict[int, SweepHistory]) -> Chart:
    """Overlays the winners of sweeps that share a metric. The keys are their places in the comparison."""
    metric = metric_of(next(iter(sweeps.values())).state)
    title, traces = f"The winners' validation {metric}", []
    for place, sweep in sweeps.items():
        if winner := sweep.state.winner():
            curves, label = {winner.id: sweep.trials[winner.id].scores}, literal(sweep.label)
            traces.append(_trace([winner], curves, MAX_POINTS_OF_A_LEADER, label, colour_of(place), 2.2))
    if not traces:
        return Chart(name, title, "No sweep has a winner.", None)
    x = axis("examples seen", rangemode="tozero")
    return Chart(name, title, "Each sweep's winner, as it trained.", figure(traces, x, axis(metric)))


def _chart(
    name: str, title: str, unit: str, caption: str, trials: list[Trial], curves: dict[str, Curve]
) -> Chart:
    drawn = [trial for trial in trials if any(math.isfinite(value) for _, value in curves[trial.id])]
    if not drawn:
        return Chart(name, title, "No trial has reported a finite value.", None)
    searched = (trial.id for trial in trials if trial.repeat_of is None)
    leaders = dict(zip(searched, LEADER_COLOURS, strict=False))
    others = [trial for trial in drawn if trial.id not in leaders and trial.repeat_of is None]
    if len(others) > MAX_OTHERS:
        caption += f" Of the {len(others):,} other trials, {MAX_OTHERS} are drawn, from all ranks."
    traces = [
        _trace([trial], curves, MAX_POINTS_OF_A_LEADER, trial.id, leaders[trial.id], width=2.2)
        for trial in drawn
        if trial.id in leaders
    ]
    reruns: dict[str, list[Trial]] = {}
    for trial in drawn:
        if trial.repeat_of is not None:
            reruns.setdefault(leaders.get(trial.repeat_of, GREY), []).append(trial)
    for place, (colour, some) in enumerate(reruns.items()):
        trace = _trace(thinned(some, MAX_RERUNS), curves, MAX_POINTS_OF_OTHERS, "seed reruns", colour, 1.2)
        trace["line"]["dash"], trace["marker"]["symbol"] = "dot", "circle-open"
        traces.append(trace | {"legendgroup": "reruns", "showlegend": place == 0})
    if reruns:
        caption += " A finalist's seed reruns are dotted, in its colour."
    if others:
        shown = thinned(others, MAX_OTHERS)
        traces.append(_trace(shown, curves, MAX_POINTS_OF_OTHERS, "others", GREY, width=1))
    # The last trace is drawn on top, and the best comes first in the legend.
    traces = [trace | {"legendrank": place} for place, trace in enumerate(traces)][::-1]
    return Chart(name, title, caption, figure(traces, axis("examples seen", rangemode="tozero"), axis(unit)))


def _trace(
    trials: list[Trial], curves: dict[str, Curve], max_points: int, name: str, colour: str, width: float
) -> dict[str, Any]:
    points: list[tuple[int | None, float | None, str]] = []
    for trial in trials:
        text = described(trial)
        for examples, value in thinned(curves[trial.id], max_points):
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
