"""Charts the score against each swept key."""

import math
import re
from typing import Any

from orchestrator.ledger.state import SweepState, Trial
from orchestrator.report.formatting import param_value
from orchestrator.report.page.charts.figures import Chart, axis, literal, number_axis, thinned
from orchestrator.report.page.charts.importance import identity, varied_keys
from orchestrator.report.page.charts.scatter import about_marks, scatter
from orchestrator.report.page.history import SweepHistory

AXIS_WIDTH, MIN_TICK_WIDTH, MAX_TICK_LINES = 42, 6, 3  # The widths are in characters.
JITTER = 0.36  # of the distance between two listed values
MAX_IN_LINE = 4  # With no more trials a value than this, the marks stand right above it.
_PATH = re.compile(r"[\w./-]+(/[\w.-]+)")
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2  # Its multiples spread evenly.


def parameter_charts(name: str, sweeps: dict[int, SweepHistory]) -> list[Chart]:
    """Returns a chart for each key that varies. The keys of `sweeps` are their places in a comparison."""
    trials = {place: _settings_tried(sweep.state) for place, sweep in sweeps.items()}
    keys = dict.fromkeys(
        key for place, some in trials.items() for key in varied_keys(sweeps[place].state, some)
    )
    return [_chart(f"{name}-{count}", key, sweeps, trials) for count, key in enumerate(keys, start=1)]


def _settings_tried(state: SweepState) -> list[Trial]:
    ranked = {trial.id: trial for trial in state.ranking()}
    others = (each for each in state.trials.values() if each.id not in ranked and each.repeat_of is None)
    return [*ranked.values(), *others]


def _chart(name: str, key: str, sweeps: dict[int, SweepHistory], trials: dict[int, list[Trial]]) -> Chart:
    having = {place: [trial for trial in some if key in trial.params] for place, some in trials.items()}
    values = [trial.params[key] for some in having.values() for trial in some]
    spaces = [sweep.state.config["parameters"].get(key, {}) for sweep in sweeps.values()]
    ranges = [space for space in spaces if "min" in space]
    are_numbers = all(type(value) in (int, float) for value in values)
    if ranges and are_numbers:
        ends = [*values, *(space[end] for space in ranges for end in ("min", "max"))]
        is_log = min(ends) > 0 and any(space["log"] for space in ranges)
        x = number_axis(key, min(ends), max(ends), is_log)
        placed = {place: [(trial, trial.params[key]) for trial in some] for place, some in having.items()}
    else:
        listed = [*(value for space in spaces for value in space.get("values", ())), *values]
        tried = {identity(value) for value in values}
        names = {
            identity(each): each
            for each in (sorted(values) if are_numbers else listed)
            if identity(each) in tried
        }
        slots = {each: slot for slot, each in enumerate(names)}
        x = _list_axis(key, list(names.values()))
        jitter = JITTER if len(values) > MAX_IN_LINE * len(slots) else 0
        placed = {
            place: [(trial, slots[identity(trial.params[key])] + _offset(trial, jitter)) for trial in some]
            for place, some in having.items()
        }
    caption = " ".join([*about_marks(placed), *_notes(key, sweeps, trials, having)])
    return Chart(name, f"Score against {key}", caption, scatter(sweeps, placed, x))


def _notes(
    key: str, sweeps: dict[int, SweepHistory], trials: dict[int, list[Trial]], having: dict[int, list[Trial]]
) -> list[str]:
    drawn, notes = [trial for some in having.values() for trial in some], []
    if lacking := sum(map(len, trials.values())) - len(drawn):
        notes.append(f"Trials that did not sweep it are left out: {lacking:,}.")
    if any(trial.is_mutated for trial in drawn):
        notes.append("A mutated trial is at its last value.")
    spaces = (each for sweep in sweeps.values() for each in sweep.state.config["parameters"].items())
    if linked := dict.fromkeys(other for other, space in spaces if space.get("from") == key):
        notes.append(f"Linked to it: {', '.join(linked)}.")
    return notes


def _list_axis(key: str, values: list[Any]) -> dict[str, Any]:
    """Keeps the labels level, since slanted ones take the chart's room. Of many values, only some get one."""
    texts = list(map(param_value, values))
    shortest = min(max(1, *map(len, texts)), MIN_TICK_WIDTH)
    ticks = thinned(list(enumerate(texts)), AXIS_WIDTH // (shortest + 1))
    labels = [_tick(text, AXIS_WIDTH // len(ticks) - 1) for _, text in ticks]
    options = {"tickvals": [slot for slot, _ in ticks], "ticktext": labels, "tickfont": {"size": 11}}
    return axis(key, range=[-0.5, len(values) - 0.5], tickangle=0, **options)


def _tick(text: str, width: int) -> str:
    """Wraps a text. Of a long one it keeps the end, where the names of models and files differ."""
    room = width * MAX_TICK_LINES
    if len(text) > width and (path := _PATH.fullmatch(text)):
        text = f"…{path[1]}"
    text = text if len(text) <= room else f"…{text[1 - room :]}"
    return "<br>".join(literal(text[start : start + width]) for start in range(0, len(text), width))


def _offset(trial: Trial, jitter: float) -> float:
    return round(jitter * (int(trial.id) * _GOLDEN_RATIO % 1 - 0.5), 3)
