"""What trials have learned of memory, so that later ones need not run out of it to learn the same."""

import contextlib
import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from orchestrator.config.fingerprint import digest, values_affecting
from trials.batching.memory.measurements import merge
from trials.spec import Affects, MemoryHint, TrialSpec

FORMAT = 1
MAX_SETTINGS = 2000
# Of a rate that ends so, memory depends only on whether it is zero.
_ONLY_ON_OR_OFF = (
    "dropout",
    "dropout_prob",
    "dropout_rate",
    "pdrop",
    "label_smoothing_factor",
    "max_grad_norm",
)


def memory_key(spec: TrialSpec, settings: dict[str, Any]) -> str:
    """The same for trials whose rows need the same memory and have the same room on a given device."""
    relevant = {
        key: bool(value) if key.endswith(_ONLY_ON_OR_OFF) else value
        for key, value in values_affecting(Affects.MEMORY, settings, spec.task).items()
    }
    memory = spec.memory
    room = [
        memory.limit_bytes,
        memory.max_micro_batch,
        memory.on_oom,
        memory.allow_inexact,
        spec.gpus,
        spec.workers,
    ]
    return digest([spec.task, relevant, spec.splits and spec.splits.fingerprint, room])


@dataclass(frozen=True)
class Collapse:
    trial_id: str
    batch_size: int | None
    settled: int
    reason: str


class MemoryCache:
    """Only what this run of the sweep has measured is trusted. The file's entries are hints."""

    def __init__(self, output_dir: Path) -> None:
        self._path = output_dir / "memory-book.json"
        self._hints = self._read() or {}
        self._measured: dict[str, dict[str, Any]] = {}  # by key, then by device
        self._collapses: dict[tuple[str, int], Collapse] = {}
        self._largest_trained: dict[tuple[str, int], int] = {}

    def known(self, key: str) -> dict[str, MemoryHint]:
        """By device."""
        hints = {device: MemoryHint(each, False) for device, each in self._hints.get(key, {}).items()}
        return hints | {
            device: MemoryHint(each, True) for device, each in self._measured.get(key, {}).items()
        }

    def note_findings(self, key: str, device: str, findings: dict[str, Any]) -> None:
        by_device = self._measured.setdefault(key, {})
        by_device[device] = merge(by_device[device], findings) if device in by_device else findings

    def note_collapse(self, key: str, tier: int, collapse: Collapse) -> None:
        self._collapses.setdefault((key, tier), collapse)

    def note_training(self, key: str, tier: int, settled: int) -> None:
        self._largest_trained[key, tier] = max(settled, self._largest_trained.get((key, tier), 0))

    def certain_collapse(self, key: str, tier: int, spec: TrialSpec) -> Collapse | None:
        collapse, floor = self._collapses.get((key, tier)), spec.memory.min_batch_size
        # Without a batch size in the settings, it is the script's, which its other trials had too.
        share = math.ceil(spec.settings.get("training.batch_size", floor * spec.workers) / spec.workers)
        # If the setting has also trained, its collapse had a passing cause.
        trained = self._largest_trained.get((key, tier), 0)
        return collapse if collapse and max(collapse.settled, trained) < min(floor, share) else None

    def save(self) -> None:
        """A book that cannot be written costs later sweeps a few probes, and no more."""
        with contextlib.suppress(OSError), FileLock(self._path.with_name(".memory-book.lock")):
            if not self._measured or (stored := self._read()) is None:
                return
            for key, by_device in self._measured.items():
                stored[key] = stored.pop(key, {}) | by_device
            draft = self._path.with_suffix(".draft")
            draft.write_text(
                json.dumps({"format": FORMAT, "settings": dict(list(stored.items())[-MAX_SETTINGS:])})
            )
            draft.replace(self._path)

    def _read(self) -> dict[str, dict[str, Any]] | None:
        """None for a newer release's book, which is left as it is."""
        try:
            book = json.loads(self._path.read_text())
            if book["format"] > FORMAT:
                return None
            return {key: dict(by_device) for key, by_device in book["settings"].items()}
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            return {}
