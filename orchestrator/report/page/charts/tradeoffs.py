"""Charts the score against the inference time and against the model's size, with the Pareto front."""

import re
import statistics
from collections import defaultdict
from dataclasses import dataclass
from itertools import pairwise
from math import inf
from typing import Any

from orchestrator.config.dotted_keys import flatten
from orchestrator.config.schema.script_names import trainer_name
from orchestrator.config.schema.training_arguments import affects_only_results
from orchestrator.ledger.state import Trial
from orchestrator.report.page.charts.figures import INK, Chart, colour_of, number_axis
from orchestrator.report.page.charts.importance import identity
from orchestrator.report.page.charts.scatter import Placed, about_marks, scatter
from orchestrator.report.page.history import SweepHistory, TrialCurves

TIMING_NOISE = 1.2  # A smaller ratio of two times is never taken for a difference.
LOG_SCALE_RATIO = 8
CROWDED_RATIO = 1.2  # The labels of two costs this close would overlap.
# Adapters are merged, and of the training only precision, compiling and generation bear on speed.
_NO_BEARING = re.compile(r"model\.lora|data\.(seed|max_rows)$|training\.(?!.*(f16|p16|tf32|compile|generat))")
_NO_TRADE_OFF = "so the front is the best single score"
_NO_SCORE = "No trial has ended with a score."
_NOT_RECORDED = "No scored trial has recorded it. Earlier releases did not."


@dataclass(frozen=True)
class Scored:
    place: int  # of its sweep
    trial: Trial
    history: TrialCurves


Costed = list[tuple[Scored, float]]  # best first


def tradeoff_charts(sweeps: dict[int, SweepHistory]) -> list[Chart]:
    """The sweeps' scores must compare. The keys are their places in a comparison."""
    state = next(iter(sweeps.values())).state
    scored = [
        Scored(place, trial, sweep.trials[trial.id])
        for place, sweep in sweeps.items()
        for trial in sweep.state.by_own_score()
    ]
    trusted = [each for each in scored if not each.trial.is_unverified] or scored
    trusted.sort(key=lambda each: state.sort_key(each.trial.score))
    return [_time_chart(sweeps, trusted), _size_chart(sweeps, trusted)]


def _time_chart(sweeps: dict[int, SweepHistory], scored: list[Scored]) -> Chart:
    name, title = "inference", "Score against inference time"
    timed = [each for each in scored if each.history.inference_ms]
    if not timed:
        caption = f"{_NOT_RECORDED} Nor does a Trainer that evaluates without Trainer's loop."
        return Chart(name, title, caption if scored else _NO_SCORE, None)
    alike = [each for each in timed if _hardware(each) == _hardware(timed[0])]
    models = [_model(each.history) for each in alike]
    times = defaultdict(list)
    for each, model in zip(alike, models, strict=True):
        times[model].append(each.history.inference_ms or 0)
    medians = {model: statistics.median(some) for model, some in times.items()}
    device = timed[0].history.facts.get("device", "its device")
    source = f"measured in validation on {device}, which other trials may have shared"
    others = len(scored) - len(alike)
    left_out = f" Trials on other hardware, or with no time, are left out: {others:,}." if others else ""
    spread = max(max(some) / min(some) for some in times.values())
    about_spread = f", and differ by up to {spread:.2g} times" if spread > TIMING_NOISE else ""
    costed = [(each, medians[model]) for each, model in zip(alike, models, strict=True)]
    about_front = (
        f"No swept key should change the time, {_NO_TRADE_OFF}. Sweep the model or a length for a trade-off."
        if len(medians) == 1
        else f"A worse score is on the front only if it is over {TIMING_NOISE} times as fast."
    )
    caption = (
        f"In batches, and {source}. Trials of one model are drawn at their median{about_spread}. "
        f"{about_front}{left_out}"
    )
    return _chart(name, title, "ms for an example", caption, sweeps, costed, TIMING_NOISE)


def _size_chart(sweeps: dict[int, SweepHistory], scored: list[Scored]) -> Chart:
    name, title = "size", "Score against model size"
    costed = [
        (each, size / 1e6) for each in scored if (size := int(each.history.facts.get("model_parameters", 0)))
    ]
    if not costed:
        return Chart(name, title, _NOT_RECORDED if scored else _NO_SCORE, None)
    others = len(scored) - len(costed)
    caption = "A model with merged adapters is as large as its base."
    caption += f" Trials that recorded no size are left out: {others:,}." if others else ""
    if len({size for _, size in costed}) == 1:
        caption = f"The models all have {costed[0][1]:.4g} million parameters, {_NO_TRADE_OFF}. {caption}"
    else:
        caption = f"No smaller model scored as well as one on the front. {caption}"
    return _chart(name, title, "million parameters", caption, sweeps, costed, 1)


def _hardware(scored: Scored) -> tuple[Any, ...]:
    return scored.history.facts.get("device"), scored.history.facts.get("workers"), scored.trial.tier


def _model(history: TrialCurves) -> str:
    """Returns what may bear on the time of inference. Fractions, such as rates, are taken not to."""
    bearing = {
        key: value
        for key, value in flatten(history.settings).items()
        if not (value is None or isinstance(value, float) or _NO_BEARING.match(key))
        and not affects_only_results(trainer_name(key))
    }
    return identity([history.facts.get("model_parameters"), bearing])


def pareto_front(points: list[tuple[float, float]], noise: float) -> list[int]:
    """Takes each point's loss and cost, and returns the indexes of the front, from the least loss on.

    A point with more loss is on the front only if it is over `noise` times as cheap as the one before.
    """
    front: list[int] = []
    for index in sorted(range(len(points)), key=points.__getitem__):
        if not front or points[index][1] * noise < points[front[-1]][1]:
            front.append(index)
    return front


def _chart(
    name: str,
    title: str,
    unit: str,
    caption: str,
    sweeps: dict[int, SweepHistory],
    costed: Costed,
    noise: float,
) -> Chart:
    state = next(iter(sweeps.values())).state
    points = [(state.sort_key(each.trial.score), cost) for each, cost in costed]
    front = [costed[index] for index in reversed(pareto_front(points, noise))]
    costs, outside = (
        [cost for _, cost in front],
        "top center" if state.goal == "maximize" else "bottom center",
    )
    line = {
        "name": "Pareto front",
        "x": costs,
        "y": [each.trial.score for each, _ in front],
        "text": [each.trial.id for each, _ in front],
        "textposition": [
            "middle left" if after < CROWDED_RATIO * cost else outside
            for cost, after in pairwise([*costs, inf])
        ],
        "textfont": {"color": [colour_of(each.place) if len(sweeps) > 1 else INK for each, _ in front]},
        "cliponaxis": False,
        "hoverinfo": "skip",
        "mode": "lines+markers+text",
        "line": {"color": INK, "width": 1.2, "dash": "dot", "shape": "hv"},
        "marker": {"symbol": "circle-open", "size": 17, "color": INK},
    }
    placed: Placed = {place: [] for place in sweeps}
    for each, cost in costed:
        placed[each.place].append((each.trial, cost))
    low, high = min(cost for _, cost in costed), max(cost for _, cost in costed)
    is_log = high > LOG_SCALE_RATIO * low
    high *= 2 if low == high else 1  # A single column of marks stands in the middle.
    x = number_axis(unit, low if is_log else 0, high, is_log)  # From 0, a small difference looks small.
    x["ticklabelstandoff"] = 0 if state.goal == "maximize" else 12  # The front's labels are then below it.
    return Chart(name, title, " ".join([caption, *about_marks(placed)]), scatter(sweeps, placed, x, line))
