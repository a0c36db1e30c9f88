"""Masks the messages that a trial's record or a ledger's event carries."""

from dataclasses import replace
from typing import Any, TypeVar

from trials.masking.known import Secrets

_FIELDS = ("text", "reason", "cause", "advice")
Carrier = TypeVar("Carrier")


def masked_messages(record: Carrier, secrets: Secrets) -> Carrier:
    changes: dict[str, Any] = {}
    for name in vars(record).keys() & _FIELDS:
        if isinstance(value := getattr(record, name), str):
            changes[name] = secrets.mask(value)
        elif isinstance(value, dict):
            changes[name] = {key: secrets.mask(text) for key, text in value.items()}
    return replace(record, **changes) if changes else record  # type: ignore[type-var]
