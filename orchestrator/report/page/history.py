"""Reads each trial's curves from the ledger, since the sweep's state keeps only the latest values."""

import math
import statistics
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from orchestrator.ledger import events
from orchestrator.ledger.event_log import read_events
from orchestrator.ledger.state import SweepState
from trials.records import DeviceUsed, Evaluated, Progress, Started

Curve = list[tuple[int, float]]  # examples seen, and a value that need not be finite


@dataclass
class TrialCurves:
    settings: dict[str, Any] = field(default_factory=dict)  # as the trial began
    requested_batch_size: int | None = None
    scores: Curve = field(default_factory=list)
    losses: Curve = field(default_factory=list)
    speeds: Curve = field(default_factory=list)
    peak_memory_mb: float | None = None
    donors: list[str] = field(default_factory=list)  # whose weights population-based training gave it
    facts: dict[str, str] = field(default_factory=dict)  # of its latest start
    timed_scores: list[tuple[float, float]] = field(default_factory=list)  # when each score came, and it
    costs: list[tuple[float, float, float]] = field(default_factory=list)  # start, end and device-seconds
    inference_ms: float | None = None  # for one example, in the evaluation that was least disturbed
    _counted_until: float | None = None
    _batch_size: int | None = None
    _examples_seen: int = 0

    @property
    def examples_per_second(self) -> float | None:
        finite = [speed for _, speed in self.speeds if math.isfinite(speed)]
        return statistics.median(finite) if finite else None

    def take(self, event: events.Event) -> None:
        match event:
            case events.TrialCreated():
                self.settings = event.settings
                self.requested_batch_size = self.settings["training"].get("batch_size")
            case events.TrialLaunched():
                self._counted_until = event.time
            case events.TrialEnded():
                self._counted_until = None
            case events.Reported(record=DeviceUsed() as used):
                self.costs.append((self._counted_until or event.time, event.time, used.seconds))
                self._counted_until = self._counted_until and event.time
            case events.TrialReset():  # The reused result is taken back.
                self._start_over()
                self.inference_ms = self._batch_size = None
            case events.TrialMutated():
                self.donors.append(event.donor)
                self.requested_batch_size = event.params.get("training.batch_size", self.requested_batch_size)
                self._batch_size = None
            case events.Reported(record=Started() as started):
                if self._batch_size not in (None, started.batch_size):  # It starts over from fresh weights.
                    self._start_over()
                if started.facts.get("device") != self.facts.get("device"):
                    self.inference_ms = None
                self.facts = started.facts
                self._batch_size = started.batch_size
                self.requested_batch_size = self.requested_batch_size or self._batch_size
            case events.Reported(record=Progress() as progress):
                self._examples_seen, metrics = progress.examples_seen, progress.metrics
                self._extend(self.losses, metrics.get("train_loss"))
                self._extend(self.speeds, metrics.get("examples_per_second"))
                if math.isfinite(peak := metrics.get("peak_memory_mb", math.nan)):
                    self.peak_memory_mb = max(peak, self.peak_memory_mb or 0)
                if 0 < (ms := metrics.get("inference_ms_per_example", 0)) < (self.inference_ms or math.inf):
                    self.inference_ms = ms
            case events.Reported(record=Evaluated() as evaluated):
                self._extend(self.scores, evaluated.score)
                self.timed_scores.append((event.time, evaluated.score))

    def _start_over(self) -> None:
        self.scores, self.timed_scores, self.losses, self.speeds = [], [], [], []
        self.peak_memory_mb = None

    def _extend(self, curve: Curve, value: float | None) -> None:
        if value is None:
            return
        while curve and curve[-1][0] >= self._examples_seen:  # A restart repeats some steps.
            curve.pop()
        curve.append((self._examples_seen, value))


@dataclass(frozen=True)
class SweepHistory:
    label: str  # tells it from the other sweeps of a comparison
    state: SweepState
    trials: dict[str, TrialCurves]


def read_histories(ledger: Path) -> dict[str, TrialCurves]:
    histories: dict[str, TrialCurves] = defaultdict(TrialCurves)
    for event, _ in read_events(ledger):
        if isinstance(event, events.TrialEvent):
            histories[event.trial].take(event)
    return histories
