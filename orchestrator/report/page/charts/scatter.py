"""Draws trials as marks, with their scores on the vertical axis."""

import statistics
from collections import defaultdict
from typing import Any

from orchestrator.ledger.state import Trial
from orchestrator.report.formatting import number, outcome_name, over_seeds
from orchestrator.report.page.charts.figures import (
    GRID,
    INK,
    MUTED,
    OUTCOME_MARKS,
    Figure,
    axis,
    colour_of,
    described,
    figure,
    literal,
    metric_of,
    number_axis,
    thinned,
)
from orchestrator.report.page.history import SweepHistory

Placed = dict[int, list[tuple[Trial, float]]]  # by a sweep's place, its trials in rank order, each with its x
Trace = dict[str, Any]

# These keep the page of a large sweep small and quick to draw.
MAX_BEST, MAX_OTHERS = 100, 300
GOLD = "#f5b301"
LOG_SCALE_RATIO = 30  # A few huge losses would flatten all the others.
_STRIP = {"type": "rect", "xref": "paper", "yref": "y2", "x0": 0, "x1": 1, "y0": -1, "y1": 1}
_STRIP |= {"fillcolor": GRID, "line": {"width": 0}, "layer": "below"}


def scatter(sweeps: dict[int, SweepHistory], placed: Placed, x: dict[str, Any], *lines: Trace) -> Figure:
    """One sweep's marks are coloured by outcome, and those of several by sweep."""
    state, traces = next(iter(sweeps.values())).state, list(lines)
    for place, points in placed.items():
        shown = points[:MAX_BEST] + thinned(points[MAX_BEST:], MAX_OTHERS)
        winner = sweeps[place].state.winner()
        own = _by_outcome(shown) + _seeds(shown)
        title = "winner" if sweeps[place].state.status == "completed" else "best so far"
        own += [_winner(trial, at, title) for trial, at in shown if winner and trial.id == winner.id]
        is_comparison = len(sweeps) > 1 or place > 0
        traces += _in_colour(own, sweeps[place].label, colour_of(place)) if is_comparison else own
    scores = [
        score for points in placed.values() for trial, _ in points if (score := _score(trial)) is not None
    ]
    low, high = min(scores, default=0), max(scores, default=0)
    is_log = state.goal == "minimize" and 0 < LOG_SCALE_RATIO * low < high
    y = number_axis(metric_of(state), low, high, is_log) if is_log else axis(metric_of(state))
    layout: dict[str, Any] = {}
    if any("yaxis" in trace for trace in traces):
        y["domain"], x = [0.14, 1], x | {"anchor": "y2"}
        ticks = {"tickvals": [0], "ticktext": ["no score"], "tickfont": {"size": 11, "color": MUTED}}
        layout["yaxis2"] = axis("", domain=[0, 0.09], range=[-1, 1], fixedrange=True, **ticks)
        layout["shapes"] = [_STRIP]
    return figure(traces, x, y, **layout)


def about_marks(placed: Placed) -> list[str]:
    notes = []
    if any(trial.outcome == "stopped_early" for points in placed.values() for trial, _ in points):
        notes.append("A diamond was stopped early, so its score is not final.")
    if any(len(points) > MAX_BEST + MAX_OTHERS for points in placed.values()):
        notes.append(f"The best {MAX_BEST} trials are drawn, and {MAX_OTHERS} from all other ranks.")
    return notes


def _score(trial: Trial) -> float | None:
    """A trial that went wrong gives no model, whatever it had scored before."""
    return None if trial.outcome in ("collapsed", "diverged", "failed") else trial.score


def _by_outcome(points: list[tuple[Trial, float]]) -> list[Trace]:
    groups = defaultdict(list)
    for trial, x in points:
        kind = outcome_name(trial.outcome), trial.reused_from is not None, _score(trial) is None
        groups[kind].append((trial, x))
    traces: list[Trace] = []
    for (outcome, is_reused, has_no_score), some in sorted(
        groups.items(), key=lambda each: (list(OUTCOME_MARKS).index(each[0][0]), each[0][1:])
    ):
        colour, symbol = OUTCOME_MARKS[outcome]
        name = outcome + ", reused" * is_reused
        symbol = f"{symbol}-open-dot" if is_reused and "open" not in symbol else symbol
        traces.append(
            {
                "name": name,
                "legendgroup": name,
                "showlegend": all(each["name"] != name for each in traces),
                "x": [x for _, x in some],
                "y": [_score(trial) or 0 for trial, _ in some],
                "text": [_hover(trial) for trial, _ in some],
                "hoverinfo": "text",
                "mode": "markers",
                "cliponaxis": False,
                "marker": {
                    "color": colour,
                    "symbol": symbol,
                    "size": 9 if len(points) < 100 else 6,
                    "opacity": 0.8,
                },
                **({"yaxis": "y2"} if has_no_score else {}),
            }
        )
    return traces


def _hover(trial: Trial) -> str:
    marks = ", unverified" * trial.is_unverified + ", mutated to these values" * trial.is_mutated
    seeds = "" if trial.mean_score is None else f"<br>mean {over_seeds(trial.seed_scores)}"
    return f"{described(trial)}<br>{number(_score(trial))}, {outcome_name(trial.outcome)}{marks}{seeds}"


def _seeds(points: list[tuple[Trial, float]]) -> list[Trace]:
    finalists = [
        (trial, x) for trial, x in points if trial.mean_score is not None and _score(trial) is not None
    ]
    deviations = [statistics.stdev(trial.seed_scores) for trial, _ in finalists]
    trace = {
        "name": "seeds",
        "x": [x for _, x in finalists],
        "y": [trial.mean_score for trial, _ in finalists],
        "error_y": {"array": deviations, "color": INK, "thickness": 1, "width": 3},
        "hoverinfo": "skip",
        "mode": "markers",
        "marker": {"symbol": "line-ew", "size": 9, "line": {"color": INK, "width": 1}},
    }
    return [trace] if finalists else []


def _winner(trial: Trial, x: float, title: str) -> Trace:
    return {
        "name": title,
        "x": [x],
        "y": [trial.score],
        "text": [_hover(trial)],
        "hoverinfo": "text",
        "mode": "markers",
        "marker": {"symbol": "star", "size": 15, "color": GOLD, "line": {"color": INK, "width": 1}},
    }


def _in_colour(traces: list[Trace], label: str, colour: str) -> list[Trace]:
    """Gives all of a sweep's traces its colour, and one entry in the legend."""
    return [
        trace
        | {"name": literal(label), "legendgroup": literal(label), "showlegend": place == 0}
        | {"marker": trace["marker"] | {"color": colour}}
        for place, trace in enumerate(traces)
    ]
