"""Charts the settled size, the throughput and the peak memory against the batch size."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from orchestrator.ledger.state import SweepState, Trial
from orchestrator.report.formatting import number, outcome_name
from orchestrator.report.page.charts.figures import (
    MUTED,
    OUTCOME_MARKS,
    Chart,
    axis,
    described,
    figure,
    level,
)
from orchestrator.report.page.history import TrialCurves
from trials.units import parse_bytes

Point = tuple[Trial, int, float]

NOTHING_FITS = 0.5  # where a settled size of 0 is drawn, as a log axis has no 0
MAX_TICKS, MAX_NAMED, MAX_MARKS = 8, 4, 200
MARGIN = math.log10(1.5)


def batch_charts(state: SweepState, histories: dict[str, TrialCurves]) -> list[Chart]:
    trials = [(trial, histories[trial.id]) for trial in state.trials.values() if trial.repeat_of is None]
    settled = _known((trial, each.requested_batch_size, trial.settled_batch_size) for trial, each in trials)
    speeds = _known((trial, trial.batch_size, each.examples_per_second) for trial, each in trials)
    peaks = _known((trial, trial.batch_size, each.peak_memory_mb) for trial, each in trials)
    limit = state.config["memory"]["limit"]
    limits = [level(parse_bytes(limit) / 1e6, f"limit {limit}")] if limit else []
    return [
        _settled(settled, state.config["memory"]["min_batch_size"], state.config["resources"]["workers"]),
        _by_batch("speed", "Throughput", "Each trial's median, in training.", "examples/s", speeds, []),
        _by_batch("memory", "Peak memory", "Each trial's highest, on one device.", "MB", peaks, limits),
    ]


def _known(points: Iterable[tuple[Trial, int | None, float | None]]) -> list[Point]:
    return [(trial, x, y) for trial, x, y in points if x and y is not None]


def _settled(points: list[Point], floor: int, workers: int) -> Chart:
    name, title = "settled", "Requested and settled size"
    if not points:
        return Chart(name, title, "No trial has measured what fits.", None)
    traces = _traces(points, "rows per micro-batch")
    for trace in traces:
        trace["y"] = [size or NOTHING_FITS for size in trace["y"]]
    batches = [x for _, x, _ in points]
    ends = [min(batches) / 2, max(batches) * 2]
    whole = {
        "name": "whole batch",
        "x": ends,
        "y": [each / workers for each in ends],
        "mode": "lines",
        "line": {"color": MUTED, "width": 1, "dash": "dot"},
        "hoverinfo": "skip",
    }
    sizes = [floor, max(batches) / workers, *(y or NOTHING_FITS for _, _, y in points)]
    ticks = [NOTHING_FITS, *_powers_of_two(max(sizes))]
    y = axis("settled rows per micro-batch", **_log_scale(sizes, ticks))
    caption = "Under the dotted line a batch is split. Under the floor too, the trial collapses."
    x = _batch_axis("requested batch size", batches)
    shapes = [level(floor, f"floor {floor}")]
    return Chart(name, title, caption, figure([*traces, whole], x, y, shapes=shapes))


def _by_batch(
    name: str, title: str, caption: str, unit: str, points: list[Point], shapes: list[dict[str, Any]]
) -> Chart:
    if not points:
        return Chart(name, title, "No trial has measured it.", None)
    if len(points) > MAX_MARKS:  # Rounding lets close points share a mark.
        points = [(trial, x, float(f"{y:.2g}")) for trial, x, y in points]
    top = max(*(y for _, _, y in points), *(shape["y0"] for shape in shapes), 1)
    x, y = _batch_axis("batch size", [x for _, x, _ in points]), axis(unit, range=[0, top * 1.12])
    return Chart(name, title, caption, figure(_traces(points, unit), x, y, shapes=shapes))


def _traces(points: list[Point], unit: str) -> list[dict[str, Any]]:
    """Returns a trace for each outcome. Trials at one point share a mark, which grows with them."""
    places: dict[str, dict[tuple[int, float], list[Trial]]] = defaultdict(lambda: defaultdict(list))
    for trial, x, y in points:
        places[outcome_name(trial.outcome)][x, y].append(trial)
    return [
        {
            "name": outcome,
            "x": [x for x, _ in marks],
            "y": [y for _, y in marks],
            "text": [f"batch {x}: {number(y)} {unit}<br>{_named(each)}" for (x, y), each in marks.items()],
            "hoverinfo": "text",
            "mode": "markers",
            "marker": {
                "color": colour,
                "symbol": symbol,
                "opacity": 0.8,
                "size": [min(10 + math.log2(len(each)), 15) for each in marks.values()],
            },
        }
        for outcome, (colour, symbol) in OUTCOME_MARKS.items()
        if (marks := places.get(outcome))
    ]


def _named(trials: list[Trial]) -> str:
    more = [f"and {len(trials) - MAX_NAMED:,} more"] if len(trials) > MAX_NAMED else []
    return "<br>".join([*map(described, trials[:MAX_NAMED]), *more])


def _batch_axis(title: str, sizes: list[int]) -> dict[str, Any]:
    ticks = sorted(set(sizes)) if len(set(sizes)) <= MAX_TICKS else _powers_of_two(max(sizes))
    return axis(title, **_log_scale(sizes, ticks))


def _powers_of_two(largest: float) -> list[int]:
    return [2**power for power in range(math.ceil(math.log2(largest)) + 1)]


def _log_scale(values: Iterable[float], ticks: Iterable[float]) -> dict[str, Any]:
    logs, ticks = [math.log10(value) for value in values], list(ticks)
    return {
        "type": "log",
        "range": [min(logs) - MARGIN, max(logs) + MARGIN],
        "tickvals": ticks,
        "ticktext": [str(int(tick)) for tick in ticks],
    }
