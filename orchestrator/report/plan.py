"""Formats what `plan` prints."""

from typing import Any

from orchestrator.report.formatting import aligned, number, short_params

_SIZES = ("batch_size", "settled_batch_size", "peak_memory_mb", "examples_per_second")


def plan_lines(plan: dict[str, Any]) -> list[str]:
    table = [["outcome", "batch", "settled", "peak MB", "examples/s", "a trial", "setting"]]
    reasons = []
    for each in plan["settings"]:
        outcome = each["outcome"] + (f" on tier {each['tier']}" if each["tier"] else "")
        sizes = [each[name] for name in _SIZES]
        shown = [number(round(size) if size and size >= 100 else size) for size in sizes]
        table.append([outcome, *shown, _duration(each["seconds"]), short_params(each["params"])])
        if each["reason"]:
            reasons.append(f"{short_params(each['params']) or 'It'}: {each['reason']}")
    time = "a time that is not known"
    if plan["expected_seconds"] is not None:
        pruning = ", or less with early stopping" if plan["stops_trials_early"] else ""
        time = f"about {_duration(plan['expected_seconds'])} of training steps{pruning}"
    total = f"{plan['trials']} trials, {plan['trials_at_once']} at once: {time}."
    return ["", *aligned(table), "", *reasons, total]


def _duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
