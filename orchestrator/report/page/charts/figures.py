"""Builds what the charts share. Figures are plain JSON, because Plotly's classes are slow to build."""

import html
import math
import re
from dataclasses import dataclass
from typing import Any

from orchestrator.ledger.state import SweepState, Trial
from orchestrator.report.formatting import origin_of, short_params

Figure = dict[str, Any]

INK, MUTED, GRID, ACCENT, WARNING = "#1c2430", "#667085", "#e9ecf1", "#2563c9", "#c2570c"
# Each outcome also has a shape, for readers who cannot tell the colours apart.
OUTCOME_MARKS = {
    "completed": (ACCENT, "circle"),
    "stopped early": ("#8793a5", "diamond"),
    "collapsed": (WARNING, "x"),
    "diverged": ("#a23db3", "triangle-up"),
    "failed": ("#c62835", "square"),
    "interrupted": ("#9a7b12", "triangle-down"),
    "running": ("#12876f", "circle-open"),
}
PALETTE = (ACCENT, "#e08a00", "#12876f", "#c2478f", "#7a5bd0", "#1797b8", "#8a6a3b", "#6b7f1a")
MAX_LABEL_LENGTH, MAX_LOG_TICKS = 80, 24


@dataclass(frozen=True)
class Chart:
    id: str
    title: str
    caption: str
    figure: Figure | None  # None if there is nothing to draw, and then the caption says why


def literal(text: str, max_length: int = MAX_LABEL_LENGTH) -> str:
    """Shortens and escapes a text, because Plotly reads tags and entities in all that it draws."""
    return html.escape(text if len(text) <= max_length else f"{text[: max_length - 1]}…", quote=False)


def described(trial: Trial) -> str:
    origin = f"({literal(note)}) " if (note := origin_of(trial.repeat_of, trial.reused_from)) else ""
    return f"<b>{trial.id}</b> {origin}{literal(short_params(trial.params))}"


def colour_of(place: int) -> str:
    return PALETTE[place % len(PALETTE)]


def metric_of(state: SweepState) -> str:
    return state.config["metric"]["name"]


def thinned(items: list[Any], limit: int) -> list[Any]:
    """Returns at most `limit` evenly spaced items, including the first and the last."""
    if len(items) <= limit:
        return items
    return [items[round(place * (len(items) - 1) / (limit - 1))] for place in range(limit)]


def axis(title: str, **options: Any) -> dict[str, Any]:
    return {
        "title": {"text": literal(title), "standoff": 8, "font": {"size": 12, "color": MUTED}},
        "gridcolor": GRID,
        "zeroline": False,
        "automargin": True,
        **options,
    }


def number_axis(title: str, low: float, high: float, is_log: bool) -> dict[str, Any]:
    """Returns an axis that shows all from `low` to `high`."""
    start, end = (math.log10(low), math.log10(high)) if is_log else (low, high)
    margin = 0.06 * (end - start)
    options: dict[str, Any] = {"range": [start - margin, end + margin]}
    if is_log:  # Plotly's own ticks between the powers of ten are bare digits.
        firsts = (1,) if end - start > 2.5 else (1, 3) if end - start > 1.5 else (1, 2, 3, 5, 7)
        powers = range(math.floor(start), math.ceil(end) + 1)
        ticks = thinned([float(f"{first}e{power}") for power in powers for first in firsts], MAX_LOG_TICKS)
        ticks = ticks if sum(low <= tick <= high for tick in ticks) > 1 else [low, high]
        texts = [re.sub(r"\.?0*e-0?", "e-", f"{tick:.2e}") if tick < 0.01 else f"{tick:g}" for tick in ticks]
        options |= {"type": "log", "tickvals": ticks, "ticktext": texts}
    return axis(title, **options)


def figure(traces: list[dict[str, Any]], x: dict[str, Any], y: dict[str, Any], **layout: Any) -> Figure:
    return {
        "data": traces,
        "layout": {
            "xaxis": x,
            "yaxis": y,
            "font": {"family": "system-ui, sans-serif", "size": 12, "color": INK},
            "margin": {"l": 10, "r": 14, "t": 34, "b": 10},
            "showlegend": True,
            "legend": {
                "orientation": "h",
                "x": 0,
                "y": 1.05,
                "yanchor": "bottom",
                "tracegroupgap": 0,
                "font": {"size": 11},
            },
            "hovermode": "closest",
            "hoverlabel": {"bgcolor": "white", "font": {"color": INK}, "align": "left"},
            **layout,
        },
    }


def level(y: float, text: str) -> dict[str, Any]:
    """Returns a labelled horizontal line across the chart."""
    return {
        "type": "line",
        "xref": "paper",
        "x0": 0,
        "x1": 1,
        "y0": y,
        "y1": y,
        "line": {"color": WARNING, "width": 1.5, "dash": "dash"},
        "label": {"text": literal(text), "textposition": "middle", "font": {"color": WARNING, "size": 12}},
    }
