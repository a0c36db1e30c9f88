"""Formats the lines that end a sweep, and that `status` prints."""

import math
from collections.abc import Sequence
from pathlib import Path

from orchestrator.ledger.sweep_dir import SweepFolder
from orchestrator.report import formatting
from orchestrator.report.command_lines import command_line
from orchestrator.report.formatting import Summary, duration, experiment_url, is_server, number, short_params
from orchestrator.report.view_address import address_without_view
from trials.spec import LOG

MAX_ROWS = 20
LEGEND = "batch: examples per optimizer step. settled: rows per micro-batch that fit on one device."
RESCUED = "rescued: too few rows fit without activation checkpointing, so memory.rescue turned it on."
MOSTLY_EMPTY = 1 / 3  # of a GPU's memory


def closing_lines(
    summary: Summary, config: Path | str = "CONFIG", overrides: Sequence[str] = (), resume: str = "--resume"
) -> list[str]:
    header, rows = formatting.ranking_rows(summary)
    lines = ["", *headline(summary), "", *formatting.aligned([header, *rows[:MAX_ROWS]])]
    lines += [f"... and {len(rows) - MAX_ROWS} more"] if len(rows) > MAX_ROWS else []
    was_rescued = any(trial["was_rescued"] for trial in summary["trials"])
    lines += ["", LEGEND, *([RESCUED] if was_rescued else []), ""]
    lines += _progress(summary) if "seconds_left" in summary else []
    return lines + [f"{label + ':':8} {text}" for label, text in pointers(summary, config, overrides, resume)]


def headline(summary: Summary) -> list[str]:
    reason = [f"Reason: {summary['reason']}"] if summary["reason"] else []
    return [f"Sweep {summary['name']} {summary['status']}: {formatting.outcome_counts(summary)}.", *reason]


def _progress(summary: Summary) -> list[str]:
    unfinished = [each for each in summary["trials"] if each["outcome"] in (None, "interrupted")]
    checked = [] if unfinished else [each for each in summary["trials"] if each["rank"] == 1]
    rows = [
        [
            trial["trial_id"],
            "being checked" if checked else "running" if trial["is_running"] else "waiting",
            f"{trial['fraction_done']:.0%}",
            f"{duration(trial['seconds_since_progress'])} ago" if trial["last_progress"] else "none yet",
            duration(trial["seconds_left"]),
        ]
        for trial in unfinished or checked
    ]
    table = formatting.aligned([["trial", "state", "done", "last progress", "time left"], *rows[:MAX_ROWS]])
    left, budget = summary["seconds_left"], summary["budget_seconds_left"]
    text = "not known yet" if left is None else f"about {duration(left)}"
    text += "" if budget is None else f", with {duration(budget)} left of search.max_minutes"
    return [*([*table, ""] if rows else []), f"Time left: {text}.", ""]


def _cost(summary: Summary) -> list[tuple[str, str]]:
    if not (total := summary["device_seconds"]):
        return []
    lines = [("Cost", f"{duration(total)} of device time")]
    small = [each for each in summary["trials"] if (each["needed_gpu_share"] or 1) <= MOSTLY_EMPTY]
    spent = sum(each["device_seconds"] for each in small)
    if summary["gpus"] != "auto" and len(small) > 1 and spent > total / 2:
        most = math.ceil(100 * max(each["needed_gpu_share"] for each in small))
        found = f"{len(small)} trials needed at most {most}% of their GPU's memory"
        lines.append(("Tip", f"{found}. With resources.gpus: auto they share it, if that is faster"))
    return lines


def pointers(
    summary: Summary, config: Path | str, overrides: Sequence[str], resume: str
) -> list[tuple[str, str]]:
    """Returns the winner and where to look next, each with a label."""
    folder = SweepFolder(Path(summary["directory"]))
    which = [] if folder.is_latest() else ["--sweep", folder.id]
    best, is_over = summary["best"], summary["status"] in ("completed", "failed")
    if best is None:
        lines = [("Best", "no trial gave a usable model" if is_over else "none so far")]
    else:
        score = f"{summary['metric']['name']} {number(best['score'])}"
        score += "" if best["mean_score"] is None else f" (mean over seeds {number(best['mean_score'])})"
        lines = [("Best", f"trial {best['trial_id']}, {score}  {short_params(best['params'])}".rstrip())]
        if tested := best["test_metrics"]:
            lines.append(("Test", ", ".join(f"{key} {number(each)}" for key, each in tested.items())))
        lines += [("Note", caveat) for caveat in best["caveats"]]
        lines += [("Model", best["model_dir"])] if is_over else []
    if failed := [trial["trial_id"] for trial in summary["trials"] if trial["outcome"] == "failed"]:
        lines.append(("Errors", str(Path(summary["directory"], "trials", failed[0], LOG))))
    lines += _cost(summary)
    lines += [
        ("Folder", summary["directory"]),
        ("Report", command_line("report", config, overrides, *which)),
        ("MLflow", _server_address(summary) or command_line("ui", config, overrides, *which)),
    ]
    if summary["status"] == "interrupted":
        limit = ". That takes the latest sweep that can go on, and this one has later ones" if which else ""
        lines.append(("Resume", f"run the sweep again with {resume}{limit}"))
    return lines


def _server_address(summary: Summary) -> str | None:
    """Returns where a tracking server shows the sweep. It names no view, since old ones are deleted."""
    mlflow = summary["mlflow"]
    uri, experiment_id = mlflow["tracking_uri"], mlflow["experiment_id"]
    if not is_server(uri):
        return None
    if run_id := mlflow.get("run_id"):
        return address_without_view(uri, experiment_id, run_id, summary["metric"]["goal"])
    return experiment_url(uri, experiment_id)
