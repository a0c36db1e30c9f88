"""What `plan` prints."""

from typing import Any

from orchestrator.report.formatting import aligned, number, short_params


def plan_lines(plan: dict[str, Any]) -> list[str]:
    table = [["outcome", "batch", "settled", "peak MB", "examples/s", "a trial", "setting"]]
    for each in plan["settings"]:
        sizes = (
            each[name]
            for name in ("batch_size", "settled_batch_size", "peak_memory_mb", "examples_per_second")
        )
        outcome = each["outcome"] + (f" on tier {each['tier']}" if each["tier"] else "")
        shown = [number(round(size) if size and size >= 100 else size) for size in sizes]
        table.append([outcome, *shown, _duration(each["seconds"]), short_params(each["params"])])
    reasons = [
        f"{short_params(each['params']) or 'It'}: {each['reason']}"
        for each in plan["settings"]
        if each["reason"]
    ]
    pruning = ", or less with early stopping" if plan["scheduler"] in ("asha", "median") else ""
    seconds = plan["expected_seconds"]
    time = (
        "a time that is not known"
        if seconds is None
        else f"about {_duration(seconds)} of training steps{pruning}"
    )
    return [
        "",
        *aligned(table),
        "",
        *reasons,
        f"{plan['trials']} trials, {plan['trials_at_once']} at once: {time}.",
    ]


def _duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
