"""Remembers how much memory each setting's trials need, on the GPU and on the host."""

import math
from typing import NamedTuple


class Need(NamedTuple):
    device_bytes: float
    host_bytes: float

    def at_least(self, other: "Need") -> "Need":
        return Need(max(self.device_bytes, other.device_bytes), max(self.host_bytes, other.host_bytes))


_NOTHING = Need(0, 0)


class Needs:
    def __init__(self) -> None:
        self._measured: dict[str, Need] = {}
        self._largest: Need | None = None
        self._floors: dict[str | None, Need] = {}

    def of(self, setting: str | None) -> Need:
        """Returns the need. A new setting is taken for the largest so far, and None needs a whole GPU."""
        guess = self._largest or Need(math.inf, 0)
        need = Need(math.inf, guess.host_bytes) if setting is None else self._measured.get(setting, guess)
        return need.at_least(self._floors.get(setting, _NOTHING))

    def smallest_setting(self) -> str | None:
        return min(self._measured, key=self.of, default=None)

    def measure(self, setting: str, need: Need) -> None:
        self._measured[setting] = need.at_least(self._measured.get(setting, _NOTHING))
        self._largest = need.at_least(self._largest or _NOTHING)

    def raise_to(self, setting: str | None, need: Need) -> None:
        """Sets a floor after a trial has lacked memory. It says nothing of other settings."""
        self._floors[setting] = need.at_least(self._floors.get(setting, _NOTHING))
