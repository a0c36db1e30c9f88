"""Charts the best score against the device time that a sweep had spent when it came."""

import math
from typing import Any

from orchestrator.ledger.state import Trial
from orchestrator.report.page.charts.figures import (
    Chart,
    axis,
    colour_of,
    described,
    figure,
    literal,
    metric_of,
    thinned,
)
from orchestrator.report.page.history import SweepHistory

MAX_STEPS = 150

Step = tuple[float, float, Trial]  # device-hours, the new best score, and the trial that gave it


def cost_chart(name: str, sweeps: dict[int, SweepHistory]) -> Chart:
    """Draws a step curve for each sweep. The keys are their places in a comparison."""
    metric = metric_of(next(iter(sweeps.values())).state)
    title = f"Best {metric} against device-hours"
    steps = {place: best_so_far(each) for place, each in sweeps.items() if each.state.device_seconds}
    traces = [_trace(sweeps[place], each, colour_of(place)) for place, each in steps.items() if each]
    notes = [
        f"{sweep.label} was run by an earlier release, which did not count device time."
        for sweep in sweeps.values()
        if sweep.state.device_seconds is None
    ]
    if not traces:
        return Chart(name, title, " ".join(notes) or "No trial with a score has used a device.", None)
    trials = [trial for sweep in sweeps.values() for trial in sweep.state.trials.values()]
    if any(trial.repeat_of for trial in trials):
        notes.append("Seed reruns add to the cost, and their scores are left out.")
    if any(trial.reused_from for trial in trials):
        notes.append("Reused trials cost nothing here.")
    caption = " ".join(["The best single run so far, and what all trials had cost by then.", *notes])
    x = axis("device-hours", rangemode="tozero")
    return Chart(name, title, caption, figure(traces, x, axis(metric), showlegend=len(sweeps) > 1))


def best_so_far(sweep: SweepHistory) -> list[Step]:
    state, ranked = sweep.state, sweep.state.by_own_score()
    scores = [
        (time, score, trial)
        for trial in ranked
        if trial.is_unverified == ranked[0].is_unverified
        for time, score in sweep.trials[trial.id].timed_scores
        # A score above the trial's own belongs to weights that were lost or replaced.
        if math.isfinite(score) and state.sort_key(score) >= state.sort_key(trial.score)
    ]
    gains: list[Step] = []
    for time, score, trial in sorted(scores, key=lambda each: each[0]):
        if not gains or state.sort_key(score) < state.sort_key(gains[-1][1]):
            if gains and gains[-1][0] == time:  # All reused scores come at the start.
                gains.pop()
            gains.append((time, score, trial))
    costs = [cost for history in sweep.trials.values() for cost in history.costs]
    return [(_spent_by(time, costs) / 3600, score, trial) for time, score, trial in thinned(gains, MAX_STEPS)]


def _spent_by(time: float, costs: list[tuple[float, float, float]]) -> float:
    """Spreads each amount over the time that it covers, since the ledger gets it only afterwards."""
    return sum(
        seconds if end <= time else seconds * (time - start) / (end - start)
        for start, end, seconds in costs
        if start < time or end <= time
    )


def _trace(sweep: SweepHistory, steps: list[Step], colour: str) -> dict[str, Any]:
    hours, scores, trials = zip(*steps, strict=True)
    return {
        "name": literal(sweep.label),
        "x": [*hours, (sweep.state.device_seconds or 0) / 3600],
        "y": [*scores, scores[-1]],
        "text": [*map(described, trials), "in all"],
        "mode": "lines+markers",
        "cliponaxis": False,
        "line": {"color": colour, "width": 2.2, "shape": "hv"},
        "marker": {"size": [*[7] * len(steps), 0], "opacity": 1},
        "hovertemplate": "%{text}<br>%{y:.4g} after %{x:.3g} device-hours<extra></extra>",
    }
