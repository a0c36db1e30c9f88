"""Hands the verdict of a trial's exactness check to later trials, whose own check may not fit."""

import re
from typing import Any

from orchestrator.config.fingerprint import digest, values_affecting
from trials.spec import Affects
from trials.tasks import is_script

_SIZES = re.compile(r"(len|length|size|tokens|rank)$")
_LENGTHS = re.compile(r"(len|length|tokens|train_batch_size|accumulation_steps)$", re.IGNORECASE)


class LossVerdicts:
    def __init__(self) -> None:
        self._verdicts: dict[str, dict[str, Any]] = {}

    def add(self, task: str, settings: dict[str, Any], verdict: dict[str, Any]) -> None:
        self._verdicts[_loss_key(task, settings, is_strict=verdict["status"] == "exact")] = verdict

    def known(self, task: str, settings: dict[str, Any]) -> dict[str, Any] | None:
        keys = (_loss_key(task, settings, is_strict) for is_strict in (True, False))
        return next((self._verdicts[key] for key in keys if key in self._verdicts), None)


def _loss_key(task: str, settings: dict[str, Any], is_strict: bool) -> str:
    """Returns a key that trials with the same kind of loss share.

    A weight or a size can only turn a term on or off. Another integer may choose a loss, so it counts
    where a wrong verdict would allow a split. Of a script's own values nothing is known but their names.
    """

    def kind(key: str, value: Any) -> Any:
        if is_script(task) and key.startswith("script.") and not _LENGTHS.search(key):
            return value
        is_amount = type(value) is float or (type(value) is int and (not is_strict or _SIZES.search(key)))
        return bool(value) if is_amount else value

    values = values_affecting(Affects.MEMORY, settings, task)
    return digest([is_strict, {key: kind(key, value) for key, value in values.items()}])
