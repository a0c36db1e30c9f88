"""Writes out `parameters: auto`, as if the user had typed the task's usual space."""

from typing import Any

from orchestrator.config.dotted_keys import find, is_within
from orchestrator.config.parsing.env_vars import substitute, text_at
from orchestrator.config.parsing.errors import ConfigErrors
from orchestrator.config.parsing.scalars import Scalar, as_node
from trials.errors import SettingError
from trials.tasks import TASK_NAMES, find_task
from trials.tasks.base import Task

_LORA = "model.lora"


def usual_space(written: dict[str, Any], final: dict[str, Any], errors: ConfigErrors) -> dict[str, Any]:
    """Returns the entries of `parameters`, less the keys that the config settles in another way.

    `final` is the tree as it will be after every override.
    A key that only an override fixes stays, so that it is pinned like any other swept key.
    """
    written, final = (substitute(tree, "", errors.scratch()) for tree in (written, final))
    name = final["task"].text if isinstance(final.get("task"), Scalar) else ""
    task = find_task(name) if name in TASK_NAMES else Task  # Checking refuses any other later.
    added = list(final["parameters"]) if isinstance(final.get("parameters"), dict) else []
    has_lora = find(final, _LORA) is not None or any(is_within(key, _LORA) for key in added)
    # Where LoRA is swept as a whole, no key under it can be.
    tunes_lora = has_lora and _LORA not in added
    entries = task.usual_space | (task.usual_lora_space if tunes_lora else {})
    metric = text_at(final, "metric", errors) or text_at(final, "metric.name", errors)
    space: dict[str, Any] = {}
    for key, entry in entries.items():
        is_fixed = find(written, key) is not None and find(final, key) is not None
        lacks_source = isinstance(entry, dict) and "from" in entry and entry["from"] not in space
        if not (is_fixed or lacks_source) and _can_rank(task, metric, key):
            space[key] = as_node(entry)
    return space


def _can_rank(task: type[Task], metric: str, key: str) -> bool:
    try:
        task.check_objective(metric.removeprefix("eval_"), [key])
    except SettingError:
        return False
    return True
