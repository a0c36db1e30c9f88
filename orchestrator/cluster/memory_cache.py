"""Caches memory measurements, so that later trials need not repeat the same out-of-memory errors."""

import contextlib
import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from orchestrator.config.fingerprint import digest, values_affecting
from trials.batching.memory.measurements import merge
from trials.records import Ended
from trials.spec import Affects, MemoryHint, TrialSpec
from trials.storage import write_atomically

FORMAT = 1
MAX_SETTINGS = 2000
# Memory depends only on whether a key with one of these endings is zero.
_SWITCHES = ("dropout", "dropout_prob", "dropout_rate", "pdrop", "label_smoothing_factor", "max_grad_norm")


def memory_key(spec: TrialSpec, settings: dict[str, Any]) -> str:
    """Returns a key that trials share if they need the same memory and have the same limits."""
    relevant = {
        key: bool(value) if key.endswith(_SWITCHES) and not isinstance(value, str) else value
        for key, value in values_affecting(Affects.MEMORY, settings, spec.task).items()
    }
    memory = spec.memory
    options = [memory.limit_bytes, memory.max_micro_batch, memory.on_oom, memory.allow_inexact]
    limits = [*options, spec.gpus, spec.workers]
    return digest([spec.task, relevant, spec.splits and spec.splits.fingerprint, limits])


@dataclass(frozen=True)
class Collapse:
    batch_size: int | None
    settled: int
    ended: Ended


class MemoryCache:
    """Trusts only what this run of the sweep has measured, and takes the file's entries as hints."""

    def __init__(self, output_dir: Path) -> None:
        self._path = output_dir / "memory-book.json"
        self._hints = self._read() or {}
        self._measured: dict[str, dict[str, Any]] = {}  # by key, then by device
        self._collapses: dict[tuple[str, int], Collapse] = {}
        self._largest_trained: dict[tuple[str, int], int] = {}

    def known(self, key: str) -> dict[str, MemoryHint]:
        """Returns the cached measurements, keyed by device name."""
        hints, measured = self._hints.get(key, {}), self._measured.get(key, {})
        return {device: MemoryHint(each, device in measured) for device, each in (hints | measured).items()}

    def add_measurements(self, key: str, device: str, findings: dict[str, Any]) -> None:
        by_device = self._measured.setdefault(key, {})
        by_device[device] = merge(by_device[device], findings) if device in by_device else findings

    def add_collapse(self, key: str, tier: int, collapse: Collapse) -> None:
        self._collapses.setdefault((key, tier), collapse)

    def add_training(self, key: str, tier: int, settled: int) -> None:
        self._largest_trained[key, tier] = max(settled, self._largest_trained.get((key, tier), 0))

    def certain_collapse(self, key: str, tier: int, spec: TrialSpec) -> Collapse | None:
        collapse, floor = self._collapses.get((key, tier)), spec.memory.min_batch_size
        # Without a batch size in the settings, it is the script's, which its other trials had too.
        share = math.ceil(spec.settings.get("training.batch_size", floor * spec.workers) / spec.workers)
        # If the setting has also trained, its collapse had a transient cause.
        trained = self._largest_trained.get((key, tier), 0)
        return collapse if collapse and max(collapse.settled, trained) < min(floor, share) else None

    def save(self) -> None:
        """Writes the cache if it can. A failure only costs later sweeps a few probes."""
        if not self._measured:
            return
        with contextlib.suppress(OSError), FileLock(self._path.with_name(".memory-book.lock")):
            if (stored := self._read()) is None:
                return
            for key, by_device in self._measured.items():
                stored[key] = stored.pop(key, {}) | by_device
            newest = dict(list(stored.items())[-MAX_SETTINGS:])
            write_atomically(self._path, json.dumps({"format": FORMAT, "settings": newest}))

    def _read(self) -> dict[str, dict[str, Any]] | None:
        """Returns the stored entries, or None for a newer release's file, which is left as it is."""
        try:
            content = json.loads(self._path.read_text())
            if content["format"] > FORMAT:
                return None
            return {key: dict(by_device) for key, by_device in content["settings"].items()}
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            return {}
