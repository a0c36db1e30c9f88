"""Formats what `plan` prints."""

from typing import Any

from orchestrator.report.formatting import aligned, duration, number, short_params

_SIZES = ("batch_size", "settled_batch_size", "peak_memory_mb", "examples_per_second")
_SHARING = "That is with one trial on a GPU. More are added, up to what fits, while its throughput rises."


def plan_lines(plan: dict[str, Any]) -> list[str]:
    is_shared = any(each["trials_per_gpu"] for each in plan["settings"])
    sharing = ["on a GPU"] if is_shared else []
    table = [["outcome", "batch", "settled", "peak MB", "examples/s", "a trial", *sharing, "setting"]]
    reasons = []
    for each in plan["settings"]:
        outcome = each["outcome"] + (f" on tier {each['tier']}" if each["tier"] else "")
        outcome += " (rescued)" if each["was_rescued"] else ""
        sizes = [each[name] for name in _SIZES]
        shown = [number(round(size) if size and size >= 100 else size) for size in sizes]
        shown.append(duration(each["seconds"]))
        if is_shared:
            shown.append(f"up to {each['trials_per_gpu']}" if each["trials_per_gpu"] else "-")
        table.append([outcome, *shown, short_params(each["params"])])
        if each["reason"]:
            reasons.append(f"{short_params(each['params']) or 'It'}: {each['reason']}")
    time = "a time that is not known"
    if plan["expected_seconds"] is not None:
        pruning = ", or less with early stopping" if plan["stops_trials_early"] else ""
        time = f"about {duration(plan['expected_seconds'])} of training steps{pruning}"
    total = f"{plan['trials']} trials, {plan['trials_at_once']} at once: {time}."
    lines = ["", *aligned(table), "", *reasons, total]
    return [*lines, _SHARING] if is_shared else lines
