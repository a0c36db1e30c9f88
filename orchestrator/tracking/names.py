"""Makes keys, run names and texts that MLflow accepts and that people can read."""

import re
from collections.abc import Iterable
from typing import Any

from orchestrator.report.formatting import short_params

MAX_KEY_LENGTH = 240
MAX_RUN_NAME_LENGTH = 120
_LEGAL = re.compile(r"[\w\- :]+([./][\w\- :]+)*")


class Keys:
    """Gives each name its own legal key. A legal name keeps itself, unless an earlier one took that key."""

    def __init__(self) -> None:
        self._keys: dict[str, str] = {}
        self._taken: set[str] = set()

    def of(self, names: Iterable[str]) -> dict[str, str]:
        names = list(names)
        for name in sorted(set(names) - self._keys.keys(), key=lambda name: (_legal(name) != name, name)):
            key, number = _legal(name), 1
            while key in self._taken:
                number += 1
                key = f"{_legal(name)}_{number}"
            self._keys[name] = key
            self._taken.add(key)
        return {name: self._keys[name] for name in names}


def _legal(name: str) -> str:
    key = re.sub(r"[^\w\- :./]", "_", name.replace("@", "_at_"))[:MAX_KEY_LENGTH]
    return key if _LEGAL.fullmatch(key) else re.sub(r"[./]", "_", key) or "_"


def storable(text: str) -> str:
    """Replaces what PostgreSQL refuses: NUL, and the surrogates of bytes that were not UTF-8."""
    return re.sub("[\0\ud800-\udfff]", "\ufffd", text)


def run_name(trial_id: str, params: dict[str, Any]) -> str:
    return f"{trial_id} {short_params(params)}".strip()[:MAX_RUN_NAME_LENGTH]
