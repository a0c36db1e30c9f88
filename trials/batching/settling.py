"""Settles the micro-batch before training, and lowers it when memory runs short later."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal, NoReturn

import torch

from trials.batching import exactness
from trials.batching.attempts import Attempts
from trials.batching.batch import Batch
from trials.batching.errors import BatchCollapsed, CannotSplit
from trials.batching.gradients import Gradients
from trials.batching.probe import Probe
from trials.batching.samples import Samples, choose_samples
from trials.batching.sizing import LATE_FALL, Capacity, is_collapse
from trials.batching.untouched import Snapshot

Splitting = Literal["exact", "always", "never"]

PASSING_SHORTAGE_SECONDS = 1.0


class Sizer:
    samples: Samples

    def __init__(
        self, gradients: Gradients, attempts: Attempts, min_batch_size: int, splitting: Splitting
    ) -> None:
        self._gradients = gradients
        self._attempts = attempts
        self._probe = Probe(gradients, attempts)
        self._min_batch_size = min_batch_size
        self._splitting = splitting
        self.capacity = Capacity.tight(0, 0)
        self.verdict = exactness.Verdict("exact", trim=False)
        # Buffers that a pass changes, and that a failed step must put back.
        self.running_buffers: list[torch.Tensor] = []

    @property
    def may_split(self) -> bool:
        if self._splitting == "exact":
            return self.verdict.exactness != "unsplittable"
        return self._splitting == "always"

    def settle(self, loader: Any, first: Batch) -> None:
        with self._leaving_no_trace():
            self.samples = samples = choose_samples(loader, first, self._gradients.loss)
            if samples.batch_size > 1:
                self.verdict = exactness.check(self._gradients, self._attempts, samples.mixed)
            if self.verdict.exactness == "unsplittable":
                self._probe.fewest_rows = 2  # BatchNorm refuses a single row
            with self._room_taken():
                if self._probe.fits(samples.longest, samples.batch_size):
                    self.capacity = Capacity.ample(samples.batch_size, samples.longest.width)
                    return
                if not self.may_split:
                    rows = self._probe.largest(samples.longest, samples.batch_size - 1)
                    self._refuse(rows, samples.longest.width)
                longest, typical = self._as_run(samples.longest), self._as_run(samples.typical)
                if longest.width > typical.width and not self._probe.fits(longest, 1):
                    self.collapse(0, longest.width)
                failed_already = typical.width == samples.longest.width
                rows = self._probe.largest(typical, samples.batch_size - failed_already)
                self._adopt(rows, typical.width)

    def lower(self, rows: int, length: int) -> None:
        """Takes in that a pass of this shape did not fit. The gradients must have been dropped."""
        if length > self.capacity.length and rows > 1:
            # Longer than anything measured, so the settled size still stands.
            self.capacity = self.capacity.after_long_pass_failed(rows, length)
            return
        typical = self._as_run(self.samples.typical)
        upper = max(self._floor, int(self.capacity.rows * LATE_FALL))
        self._adopt(self._measure(typical, upper, enough=self._floor), typical.width)

    def insist_on_whole(self, batch: Batch, last_chance: bool) -> None:
        """A batch that may not be split did not fit. Returns only if the shortage has passed."""
        upper = self.samples.batch_size
        if last_chance:
            upper = min(upper - 1, max(self._floor, int(upper * LATE_FALL)))
        rows = self._measure(batch, upper, enough=upper)
        if rows < self.samples.batch_size:
            self._refuse(rows, batch.width)

    def collapse(self, rows: int, length: int | None) -> NoReturn:
        self.capacity = Capacity.tight(rows, length or 0)
        raise BatchCollapsed(rows, self._min_batch_size, length, self._attempts.cause(nothing_fits=rows == 0))

    @property
    def _floor(self) -> int:
        return min(self._min_batch_size, self.samples.batch_size)

    def _measure(self, sample: Batch, upper: int, enough: int) -> int:
        """The rows that fit now. Too few are measured again, in case the shortage was passing."""
        for pause in (0, PASSING_SHORTAGE_SECONDS):
            time.sleep(pause)
            with self._leaving_no_trace(), self._probe.room_taken() as has_room:
                rows = self._probe.largest(sample, upper) if has_room else 0
            if rows >= enough:
                break
        return rows

    def _adopt(self, rows: int, length: int) -> None:
        if is_collapse(rows, self._min_batch_size, self.samples.batch_size):
            self.collapse(rows, length)
        self.capacity = Capacity.tight(rows, length)

    def _refuse(self, rows: int, length: int) -> NoReturn:
        self._adopt(rows, length)
        raise CannotSplit(self.samples.batch_size, rows, self.verdict.evidence or "splitting is turned off")

    def _as_run(self, sample: Batch) -> Batch:
        return self._gradients.loss.batch(sample.take(range(sample.rows), self.verdict.trim))

    @contextmanager
    def _room_taken(self) -> Iterator[None]:
        with self._probe.room_taken() as has_room:
            if not has_room:
                self.collapse(0, None)
            yield

    @contextmanager
    def _leaving_no_trace(self) -> Iterator[None]:
        snapshot = Snapshot(self._attempts.memory.device, self._gradients.model.buffers())
        try:
            with self._attempts.memory.probing():
                yield
        except (BatchCollapsed, CannotSplit):  # after any other error the device may be unusable
            snapshot.restore()
            raise
        self.running_buffers = snapshot.changed_buffers() or self.running_buffers
        snapshot.restore()
