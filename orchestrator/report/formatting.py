"""Formats the values and tables that every view of a sweep shares."""

import json
import math
import re
import statistics
from collections import Counter
from collections.abc import Collection, Iterable
from typing import Any

Summary = dict[str, Any]

MAX_RANKED_IN_MLFLOW = 15
MAX_NOTE_LENGTH = 4900
MAX_VALUES_SHOWN = 12


def number(value: Any) -> str:
    if value is None:
        return "-"
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def trial_limit(count: int) -> str:
    return f"up to {count} trials" if count > 1 else "1 trial"


def short_params(params: dict[str, Any]) -> str:
    return " ".join(f"{name}={param_value(params[key])}" for key, name in param_names(params).items())


def param_names(keys: Collection[str]) -> dict[str, str]:
    """Shortens each key to its last part, unless two would then be the same."""
    uses = Counter(key.rpartition(".")[2] for key in keys)
    return {key: last if uses[last := key.rpartition(".")[2]] == 1 else key for key in keys}


def param_value(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.3g}"
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))


def short_list(values: list[Any]) -> str:
    shown, more = ", ".join(map(param_value, values[:MAX_VALUES_SHOWN])), len(values) - MAX_VALUES_SHOWN
    return f"{shown} and {more:,} more" if more > 0 else shown


def printable(text: str) -> str:
    """Escapes control characters, so that text from data or code cannot steer the terminal."""
    return "".join(each if each.isprintable() or each == "\n" else repr(each)[1:-1] for each in text)


def aligned(table: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]


def ranking_rows(summary: Summary) -> tuple[list[str], list[list[str]]]:
    """Returns the header, and a row for each trial in rank order. Reruns show only beside their finalist."""
    trials = [trial for trial in summary["trials"] if trial["repeat_of"] is None]
    scores = {"score": summary["metric"]["name"]}
    scores |= {"mean_score": "mean"} if any(trial["mean_score"] is not None for trial in trials) else {}
    reruns = Counter(trial["repeat_of"] for trial in summary["trials"])
    header = ["rank", "trial", *scores.values(), "batch", "settled", "outcome", "parameters"]
    rows = [
        [
            number(trial["rank"]),
            trial["trial_id"],
            *(number(trial[name]) for name in (*scores, "batch_size", "settled_batch_size")),
            (trial["outcome"] or "running") + _marks(trial, reruns[trial["trial_id"]]),
            short_params(trial["params"]),
        ]
        for trial in sorted(trials, key=lambda trial: trial["rank"] or math.inf)
    ]
    return header, rows


def _marks(trial: dict[str, Any], reruns: int) -> str:
    is_unverified = trial["exactness"] == "unverified" and trial["was_split"] and trial["score"] is not None
    marks = [trial["exactness"]] if is_unverified or trial["exactness"] == "approximate" else []
    marks += ["rescued"] if trial["was_rescued"] else []
    marks += ["reused"] if trial["reused_from"] else []
    marks += [_seed_reruns(reruns)] if reruns else []
    return f" ({', '.join(marks)})" if marks else ""


def _seed_reruns(count: int) -> str:
    return f"{count} seed rerun{'s' * (count > 1)}"


def origin_of(repeat_of: str | None, reused_from: str | None) -> str:
    """Says where a trial comes from, unless it is a new setting that this sweep has trained."""
    notes = (repeat_of and f"seed rerun of {repeat_of}", reused_from and f"reused from {reused_from}")
    return ", ".join(filter(None, notes))


def outcome_name(outcome: str | None) -> str:
    return (outcome or "running").replace("_", " ")


def outcome_counts(summary: Summary) -> str:
    return trial_counts(summary["trials"])


def trial_counts(trials: Iterable[dict[str, Any]]) -> str:
    """Counts the settings by outcome. Seed reruns are no new settings, and are counted apart."""
    trials = list(trials)
    searched = [trial for trial in trials if trial["repeat_of"] is None]
    counts = Counter(outcome_name(trial["outcome"]) for trial in searched)
    text = ", ".join(f"{count} {outcome}" for outcome, count in counts.most_common()) or "no trials"
    if reused := sum(trial["reused_from"] is not None for trial in searched):
        text += f" ({reused} of the {len(searched)} reused)"
    if reruns := len(trials) - len(searched):
        text += f", and {_seed_reruns(reruns)}"
    return text


def over_seeds(scores: list[float]) -> str:
    """Gives the mean and the standard deviation of two or more scores."""
    return f"{number(statistics.fmean(scores))} {spread(scores)} ({len(scores)} seeds)"


def spread(scores: list[float]) -> str:
    return f"± {statistics.stdev(scores):.2g}" if len(scores) > 1 else ""


def ranking_markdown(summary: Summary) -> str:
    header, rows = ranking_rows(summary)
    text = f"Trials: {outcome_counts(summary)}.\n\n{_markdown_row(header)}{'|---' * len(header)}|\n"
    for row in map(_markdown_row, rows[:MAX_RANKED_IN_MLFLOW]):
        text += row if len(text) + len(row) <= MAX_NOTE_LENGTH else ""
    return text


def _markdown_row(cells: list[str]) -> str:
    escaped = (re.sub(r"[\\`*_\[\]<>|!&~]", r"\\\g<0>", " ".join(cell.split())) for cell in cells)
    return f"| {' &emsp;| '.join(escaped)} |\n"  # MLflow puts no space between cells.


def is_server(tracking_uri: str) -> bool:
    return tracking_uri.startswith(("http://", "https://"))


def experiment_url(server: str, experiment_id: str | None) -> str:
    """Returns the experiment's page, without any credentials and options of the server's URI."""
    server = re.sub(r"//.*@", "//", server).partition("?")[0].rstrip("/")
    # Without the tab and the workflow, MLflow opens its page for tracing, which shows no run.
    page = f"/#/experiments/{experiment_id}/runs?workflowType=machine_learning"
    return server + page if experiment_id else server


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
