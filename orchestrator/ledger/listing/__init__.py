"""Orders sweeps by the first lines of their ledgers, and tells a sweep from the user's copies of it."""

import json
import re
import time
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

LEDGER = "ledger.jsonl"
STAMP = "%Y%m%d-%H%M%S"
_GIVEN_NAME = re.compile(r"(\d{8}-\d{6})(-\d{3,})?")
MAX_START_UP_SECONDS = 24 * 3600  # from the making of a folder to its ledger's first line


@dataclass(frozen=True)
class Entry:
    path: Path
    start: dict[str, Any] = field(default_factory=dict)  # the first line, if it can be read

    @classmethod
    def read(cls, path: Path) -> "Entry":
        with suppress(OSError, ValueError, KeyError, TypeError), (path / LEDGER).open("rb") as file:
            start = json.loads(file.readline())
            if isinstance(start["time"], int | float) and isinstance(start["config"], dict):
                return cls(path, start)
        return cls(path)

    @property
    def began_at(self) -> float:
        """Goes by the name only if the ledger cannot be read, and then by no date in the future."""
        if self.start:
            return self.start["time"]
        made_at = time_in_name(self.path) or 0
        return made_at if made_at <= time.time() else 0

    @property
    def has_given_name(self) -> bool:
        """Says whether a sweep has made this folder, and not a user who copied or renamed one."""
        made_at = time_in_name(self.path)
        return made_at is not None and 0 <= self.began_at - made_at < MAX_START_UP_SECONDS


def time_in_name(path: Path) -> float | None:
    if found := _GIVEN_NAME.fullmatch(path.name):
        with suppress(ValueError):
            return datetime.strptime(found[1], STAMP).replace(tzinfo=UTC).timestamp()
    return None


def newest_first(paths: list[Path]) -> list[Entry]:
    """Returns one entry for each sweep. Of folders with the same first line, it takes the original."""
    entries = sorted(map(Entry.read, paths), key=_likely_original_first)
    found: dict[object, Entry] = {}
    for entry in entries:
        start = entry.start
        found.setdefault((start["time"], repr(start["config"])) if start else entry.path, entry)
    return sorted(found.values(), key=lambda each: (each.began_at, each.path), reverse=True)


def _likely_original_first(entry: Entry) -> tuple[float, Path]:
    return -(time_in_name(entry.path) or 0) if entry.has_given_name else 0, entry.path
