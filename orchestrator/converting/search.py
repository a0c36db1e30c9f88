"""Converts what steers the search: the metric, the method, `run_cap` and early termination."""

import math
import re
from typing import Any

from orchestrator.config.schema.search_space import MAX_TRIALS, Choice, Range, Space, count
from orchestrator.config.validation.defaults import DEFAULT_TRIALS
from orchestrator.converting.sweep_file import SweepFile, as_number, is_number, values_of

_GOALS = ("minimize", "maximize")
_SPLIT = re.compile(r"(eval|evaluation|val|valid|validation|dev|test|train|training)[/_.](.+)", re.DOTALL)
_ETA = 3


def metric(file: SweepFile) -> dict[str, Any]:
    place, node = "metric", file.tree.get("metric")
    if isinstance(several := file.tree.get("metrics"), list) and several and node is None:
        place, node = "metrics[0]", several[0]
        file.note("metrics", "only the first is kept: a sweep has one metric")
    elif several is not None:
        file.note("metrics", "left out: a sweep has one metric")
    entry = file.section(node, place)
    file.note_others(entry, place, ["name", "goal", "target", "impute", "impute_while_running"])
    for key in entry.keys() & {"impute", "impute_while_running"}:
        file.note(f"{place}.{key}", "left out: the search has its own rule for unfinished trials")
    name = entry.get("name")
    if not (isinstance(name, str) and name.strip()):
        file.note(place, "no metric is named, so the lowest evaluation loss wins")
        return {"name": "loss", "goal": "minimize"}
    found: dict[str, Any] = {"name": _metric_name(name, f"{place}.name", file), "goal": entry.get("goal")}
    if found["goal"] not in _GOALS:
        file.note(
            f"{place}.goal", "it is not given as minimize or maximize, so it is W&B's default, minimize"
        )
        found["goal"] = "minimize"
    if is_number(target := as_number(entry.get("target"))):
        found["target"] = target
    elif "target" in entry:
        file.note(f"{place}.target", "left out: it must be a number")
    return found


def _metric_name(logged: str, place: str, file: SweepFile) -> str:
    split, name = match.groups() if (match := _SPLIT.fullmatch(logged)) else ("", logged)
    if split != "eval":
        message = (
            f"trials are ranked on the evaluation data, by Trainer's eval_{name}. Check that it has this"
        )
        file.note(place, message)
    return f"eval_{name}" if name.startswith("eval_") else name  # Loading drops one such prefix.


def method(file: SweepFile) -> str:
    name = file.text("method")
    if name == "bayes":
        file.note(
            "method", "approximated: bayes becomes gp, also a Gaussian process, which picks other trials"
        )
        return "gp"
    if name not in ("grid", "random"):
        file.note("method", "only grid, random and bayes can be converted, so the search is random")
        return "random"
    return name


def search(method: str, parameters: Space, file: SweepFile) -> dict[str, Any]:
    size = math.prod(min(count(space), MAX_TRIALS + 1) for space in parameters.values())
    if method == "grid" and (size > MAX_TRIALS or any(map(_is_log, parameters.values()))):
        file.note(
            "method", f"the search is random: a grid takes no continuous range, and {MAX_TRIALS:,} points"
        )
        method = "random"
    cap = as_number(file.values(file.tree.get("run_cap", []), "run_cap"))
    if type(cap) is int and cap > 0:
        if cap > MAX_TRIALS:
            file.note("run_cap", f"it is lowered to the limit of {MAX_TRIALS:,} trials")
        return {"method": method, "max_trials": min(cap, MAX_TRIALS)}
    if "run_cap" in file.tree:
        file.note("run_cap", "left out: it must be a whole number above 0")
    if method == "grid":
        return {"method": method}
    file.note(
        "method", f"without run_cap W&B goes on for ever. This ends at search.max_trials, {DEFAULT_TRIALS}"
    )
    return {"method": method, "max_trials": DEFAULT_TRIALS}


def _is_log(space: Choice | Range) -> bool:
    return isinstance(space, Range) and space.log


def scheduler(training: Space, file: SweepFile) -> dict[str, Any]:
    """Returns `none` unless W&B stopped runs early, since a config's default is to do so."""
    place = "early_terminate"
    if not (entry := file.section(file.tree.get(place), place)):
        if file.tree.get(place) == {}:
            file.note(place, "left out: it is empty")
        return {"type": "none"}
    eta, first = as_number(entry.get("eta", _ETA)), None
    if entry.get("type") == "hyperband" and is_number(eta) and 1 < eta < 1e6:
        first = _first_band({key: as_number(value) for key, value in entry.items()}, eta, file)
    if not first:
        needs = "type: hyperband, an eta above 1, and min_iter or both max_iter and s"
        file.note(place, f"left out, so no trial is stopped early: it needs {needs}")
        return {"type": "none"}
    file.note_others(entry, place, ["type", "min_iter", "max_iter", "s", "eta", "strict"])
    if entry.get("strict", True) is not True:
        file.note(f"{place}.strict", "left out: a trial is judged by its score at the rung, not by its best")
    strategy = training.get("eval_strategy", Choice(["steps" if "eval_steps" in training else "epoch"]))
    if "steps" in values_of(strategy):
        unit = (
            f"Its first band, at {first}, counts evaluations, which come by steps: set grace_epochs to match"
        )
        first = 1
    else:
        unit = "Its iterations count logged scores, and each is taken to be an epoch"
    file.note(place, f"approximated: hyperband becomes asha. {unit}")
    return {"type": "asha", "grace_epochs": first, "reduction_factor": eta}


def _first_band(entry: dict[str, Any], eta: float, file: SweepFile) -> int | None:
    """Returns the iteration at which W&B first stops runs."""
    least, most, bands = (entry.get(key, "") for key in ("min_iter", "max_iter", "s"))
    if is_number(most) and is_number(bands):
        if "min_iter" in entry:
            file.note("early_terminate.min_iter", "left out: W&B ignores it beside max_iter and s")
        first = None
        for _ in range(min(int(bands), 1000)):
            if (most := most / eta) < 1:
                break
            first = int(most)
        return first
    for key in entry.keys() & {"max_iter", "s"}:
        file.note(f"early_terminate.{key}", "left out: max_iter and s count only together")
    return int(least) if is_number(least) and least >= 1 else None
