"""Sets several sweeps side by side, and says where their scores do not compare."""

import json
from collections.abc import Callable, Iterable
from typing import Any

from orchestrator.config.dotted_keys import find, flatten
from orchestrator.config.schema.sections import SweepConfig
from orchestrator.ledger.caveats import caveats
from orchestrator.ledger.state import SweepState
from orchestrator.report import formatting
from orchestrator.report.formatting import number
from orchestrator.report.page.charts.cost import cost_chart
from orchestrator.report.page.charts.curves import winners_curves
from orchestrator.report.page.charts.figures import Chart, metric_of
from orchestrator.report.page.charts.parameters import parameter_charts
from orchestrator.report.page.charts.tradeoffs import tradeoff_charts
from orchestrator.report.page.history import SweepHistory
from trials.tasks import find_task, is_custom_trainer

Table = dict[str, list[str]]  # by a row's heading, a cell for each sweep

_LOSSES = ("loss", "perplexity")


def obstacles(sweeps: list[SweepHistory]) -> list[str]:
    """Returns each reason why the sweeps' scores do not compare, or may not."""
    configs = [sweep.state.config for sweep in sweeps]
    is_custom = any(is_custom_trainer(config["task"]) for config in configs)
    is_loss = any(metric_of(sweep.state) in _LOSSES for sweep in sweeps)
    task = None if is_custom else find_task(configs[0]["task"])
    is_by_token = task is not None and task.shares_max_length
    predicts_tokens = task is None or task.auto_class.endswith("LM")
    checks: list[tuple[bool, Callable[[SweepHistory], Any], str]] = [
        (True, lambda each: _objective(each.state), "are not comparable: the metric differs"),
        (True, lambda each: each.state.config["task"], "are not comparable: the task differs"),
        (True, _data, "are not comparable unless the validation rows stayed the same: the data differs"),
        (
            is_custom,
            lambda each: each.state.inputs.get("code"),
            "may not be comparable: the code that computes them differs",
        ),
        (
            is_by_token,
            lambda each: _of_winner(each, "data.max_length"),
            "may not be comparable: they count the tokens within data.max_length, which differs",
        ),
        (
            is_loss and predicts_tokens,
            lambda each: _of_winner(each, "model.name"),
            "may not be comparable: a loss by token depends on the tokenizer, and the base model differs",
        ),
    ]
    found = []
    for applies, value_of, text in checks:
        groups: dict[str, list[str]] = {}
        for sweep in sweeps if applies else ():
            if (value := value_of(sweep)) is not None:
                groups.setdefault(str(value), []).append(sweep.label)
        if len(groups) > 1:
            sides = " against ".join(" and ".join(labels) for labels in groups.values())
            found.append(f"The scores {text} ({sides}).")
    return found


def _objective(state: SweepState) -> str:
    return f"{state.goal} {metric_of(state)}"


def _data(sweep: SweepHistory) -> list[str] | None:
    """Returns the data's fingerprints. Only the trials know those of the rows that a custom Trainer loads."""
    if "data" in sweep.state.inputs:
        return sorted(sweep.state.inputs["data"].split())
    sampled = sorted({each.facts.get("data_fingerprint", "") for each in sweep.trials.values()} - {""})
    return [*sweep.state.inputs.get("data files", "").split(), *sampled] or None


def _of_winner(sweep: SweepHistory, key: str) -> Any:
    winner = sweep.state.winner()
    return find(sweep.trials[winner.id].settings, key) if winner else None


def verdict(sweeps: list[SweepHistory]) -> str | None:
    """Names the sweep whose winner scored best, where the scores compare."""
    winners = [(sweep, winner) for sweep in sweeps if (winner := sweep.state.winner())]
    if len(winners) < 2 or obstacles(sweeps):
        return None
    state, has_means = sweeps[0].state, all(winner.mean_score is not None for _, winner in winners)
    scores = [((each.mean_score if has_means else each.score) or 0, sweep.label) for sweep, each in winners]
    (best, first), (runner_up, second), *_ = sorted(scores, key=lambda each: state.sort_key(each[0]))
    what = f"{'mean ' if has_means else ''}validation {metric_of(state)}"
    what += " so far" * any(sweep.state.status != "completed" for sweep, _ in winners)
    if best == runner_up:
        *tied, last = (label for score, label in scores if score == best)
        return f"{', '.join(tied)} and {last} tie for the best {what}."
    return f"{first} has the best {what}, {abs(best - runner_up):.2g} ahead of {second}."


def results(sweeps: list[SweepHistory]) -> Table:
    return _table([_result(sweep.state) for sweep in sweeps])


def _result(state: SweepState) -> dict[str, str]:
    trials, metric = list(state.trials.values()), metric_of(state)
    row = {"status": state.status, "trials": formatting.trial_counts(map(vars, trials))}
    if winner := state.winner():
        origin = formatting.origin_of(None, winner.reused_from)
        so_far = "" if state.status == "completed" else " so far"
        row["winner"] = f"trial {winner.id}{so_far}" + (f", {origin}" if origin else "")
        row[f"validation {metric}"] = number(winner.score)
        if winner.mean_score is not None:
            row[f"{metric} over seeds"] = formatting.over_seeds(winner.seed_scores)
        row |= {f"test {name}": number(value) for name, value in (winner.test_metrics or {}).items()}
    seconds = state.device_seconds
    row["device-hours"] = "not counted" if seconds is None else f"{seconds / 3600:.3g}"
    row["running time"] = formatting.duration(state.seconds)
    notes = [state.reason, *(caveats(state) if winner else ())]
    return row | ({"notes": ";\n".join(filter(None, notes))} if any(notes) else {})


def winning_values(sweeps: list[SweepHistory]) -> Table:
    """Gives each key that any sweep has swept, with the fixed value where a sweep has not."""
    winners = [sweep.state.winner() for sweep in sweeps]
    keys = dict.fromkeys(key for winner in winners if winner for key in winner.params)
    rows = []
    for sweep, winner in zip(sweeps, winners, strict=True):
        fixed = {key: value for key in keys if (value := _of_winner(sweep, key)) is not None}
        row = {key: f"{formatting.param_value(value)} (fixed)" for key, value in fixed.items()}
        swept = winner.params if winner else {}
        rows.append(row | {key: formatting.param_value(value) for key, value in swept.items()})
    return _table(rows)


def differences(sweeps: list[SweepHistory]) -> Table:
    """Returns the config keys and the inputs that are not the same in all the sweeps."""
    table = _table([_settings(sweep.state) for sweep in sweeps], missing="not set")
    return {key: cells for key, cells in table.items() if len(set(cells)) > 1}


def _settings(state: SweepState) -> dict[str, str]:
    config = dict(state.config)
    spaces = {f"parameters.{key}": space for key, space in config.pop("parameters").items()}
    # An earlier release stored fewer keys, and ran as their defaults say.
    for name, default in SweepConfig.model_construct():
        if name in ("search", "scheduler", "memory", "resources", "recovery"):
            config[name] = dict(default) | config[name]
    values = {key: value for key, value in flatten(config).items() if key not in state.config["parameters"]}
    texts = {key: _text(value) for key, value in (values | spaces).items() if value is not None}
    return texts | {f"input: {name}": fingerprint for name, fingerprint in state.inputs.items()}


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _table(columns: list[dict[str, str]], missing: str = "-") -> Table:
    return {key: [column.get(key, missing) for column in columns] for key in _merged(columns)}


def _merged(orders: Iterable[Iterable[str]]) -> list[str]:
    """Joins lists of keys, and puts a new key behind the one that it followed."""
    keys: list[str] = []
    for order in orders:
        place = 0
        for key in order:
            if key not in keys:
                keys.insert(place, key)
            place = keys.index(key) + 1
    return keys


def overlaid_charts(sweeps: list[SweepHistory]) -> list[list[Chart]]:
    """Returns rows of charts. Only sweeps with the same metric and goal share one."""
    rows = []
    for count, objective in enumerate(dict.fromkeys(_objective(sweep.state) for sweep in sweeps), start=1):
        some = {place: each for place, each in enumerate(sweeps) if _objective(each.state) == objective}
        rows.append([cost_chart(f"cost-{count}", some), winners_curves(f"winners-{count}", some)])
        rows.append(parameter_charts(f"parameter-{count}", some))
    if not obstacles(sweeps):
        return [*rows, tradeoff_charts(dict(enumerate(sweeps)))]
    reason = (
        "A front across scores that may not compare would mislead. Each sweep's own report has its fronts."
    )
    return [*rows, [Chart("fronts", "Score against inference time and model size", reason, None)]]
