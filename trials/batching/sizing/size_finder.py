"""Settles the micro-batch before training, and lowers it when memory runs short later."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NoReturn

from trials.batching.errors import BatchCollapsed, CannotSplit
from trials.batching.gradients.accumulation import Gradients
from trials.batching.memory.measurements import Measurements
from trials.batching.memory.oom_guard import OomGuard
from trials.batching.microbatch.batch import Batch, MicroBatches
from trials.batching.microbatch.length_buckets import bucket_by_length
from trials.batching.microbatch.partition import LATE_FALL, Capacity, is_collapse, plan_passes, shard_rows
from trials.batching.options import Splitting
from trials.batching.sizing import exactness
from trials.batching.sizing.cost_model import training_cost
from trials.batching.sizing.probe import Probe
from trials.batching.sizing.probe_samples import Samples, choose_samples
from trials.batching.state_snapshot import Buffer, Snapshot, buffers_of

TRANSIENT_OOM_SECONDS = 1.0
# Not all of a row's memory shrinks with its length.
SHARE_OF_TOKENS_FOR_SHORT_ROWS = 0.9
_UNMEASURED = Capacity.tight(0, 0)


class MicroBatchSizeFinder:
    samples: Samples

    def __init__(
        self,
        gradients: Gradients,
        attempts: OomGuard,
        findings: Measurements,
        min_batch_size: int,
        splitting: Splitting,
        max_rows: int,
        devices: int,
    ) -> None:
        self.max_rows = max_rows
        self._devices = devices
        self._gradients = gradients
        self._attempts = attempts
        self._findings = findings
        self._probe = Probe(gradients, attempts, findings)
        self._late_probe = Probe(gradients, attempts, findings=None)
        self._min_batch_size = min_batch_size
        self._splitting = splitting
        self.cost = training_cost(gradients.loss, is_shared=devices > 1)
        self.capacity = _UNMEASURED
        self.verdict = exactness.ExactnessResult("unverified", trim=False)
        # Buffers that a pass changes, and that a failed step must put back.
        self.running_buffers: list[Buffer] = []

    @property
    def settled(self) -> int | None:
        return None if self.capacity is _UNMEASURED else self.capacity.rows

    @property
    def may_split(self) -> bool:
        if self._splitting == "exact":
            return self.verdict.exactness != "unsplittable"
        return self._splitting == "always"

    @property
    def may_cut_for_speed(self) -> bool:
        return self._splitting != "never" and self.verdict.exactness == "exact" and self.verdict.trim

    def check(self, loader: Any, first: Batch) -> None:
        with self._leaving_no_trace():
            self.samples = samples = choose_samples(loader, first, self._gradients.loss)
            if samples.batch_size == 1:
                self.verdict = exactness.ExactnessResult("exact", trim=False)
            else:
                self.verdict = exactness.check(
                    self._gradients, self._attempts, self._findings, samples.mixed, self.max_rows
                )

    def settle(self, first: Batch) -> None:
        if self.verdict.exactness == "unsplittable":
            # BatchNorm refuses a single row.
            self._probe.fewest_rows = self._late_probe.fewest_rows = min(2, self.max_rows)
        with self._leaving_no_trace(), self._room_taken():
            self._find_capacity()
            if self._probe.skipped_a_fit and self._attempts.memory.counts_only_probes:
                self._weigh_the_largest_pass(first)

    def plan(self, batch: Batch, rows: Sequence[int], max_rows: int) -> MicroBatches:
        capacity, trim, cost = self.capacity, self.verdict.trim, self.cost

        def rows_at(length: int) -> int:
            return min(capacity.rows_at(length), max_rows)

        if len(rows) <= max_rows and capacity.takes_whole(len(rows), batch.width):
            plain = MicroBatches(batch, [list(rows)], trim and len(rows) < batch.rows)
        elif self.may_split:
            plain = MicroBatches(batch, plan_passes(batch.lengths(trim), rows_at, rows), trim)
        else:  # a collator made more rows than were probed, and more than max_micro_batch
            raise self.refusal(batch.rows, max_rows)
        if cost is None or not self.may_cut_for_speed or not cost.is_worth_a_look(len(rows), batch.width):
            return plain
        cheaper = bucket_by_length(
            plain.passes, batch.lengths(plain.trim), batch.lengths(trim=True), rows_at, cost
        )
        return plain if cheaper is None else MicroBatches(batch, cheaper, trim=True)

    def _find_capacity(self) -> None:
        samples, share = self.samples, self._share
        upper = min(share, self.max_rows)
        if upper == share or not self.may_split:
            # The exact limit, and not just a yes or no, also answers runs with other batch sizes.
            rows = self._probe.largest(samples.longest, upper)
            if rows == share:
                self.capacity = Capacity.ample(share, samples.longest.width)
                return
            if not self.may_split:
                self._refuse(rows, samples.longest.width)
        longest = self._gradients.loss.batch(samples.longest.take([0], self.verdict.trim))
        typical = self._as_run(samples.typical)
        if longest.width > typical.width and not self._probe.fits(longest, 1):
            self.collapse(0, longest.width)
        self._adopt(self._probe.largest(typical, upper), typical.width)
        self._allow_more_short_rows(upper)

    def _weigh_the_largest_pass(self, batch: Batch) -> None:
        """Or else the peak on record would be that of the exactness check."""
        parts = self.plan(batch, shard_rows(batch.lengths(trim=True), self._devices)[0], self.max_rows)
        rows = max(parts.passes, key=lambda each: math.prod(parts.shape(each)))
        self._probe.measure_peak(self._gradients.loss.batch(parts.take(rows)))

    def _allow_more_short_rows(self, upper: int) -> None:
        """One try, at about as many tokens as fit. With two sequences a row, tokens are not all alike."""
        capacity, median = self.capacity, self._as_run(self.samples.median)
        if not self.may_cut_for_speed or len(median.lengths(trim=True)[0]) > 1:
            return
        tokens = capacity.rows * capacity.length * SHARE_OF_TOKENS_FOR_SHORT_ROWS
        rows = min(upper, int(tokens / median.width))
        if rows > capacity.rows and self._probe.fits(median, rows):
            self.capacity = replace(capacity, shorter=(rows, median.width))

    def note_shortage(self, rows: int, length: int) -> None:
        """For the record only. A later run that avoided this pass would draw other dropout masks."""
        self._findings.note("training", rows, length, fitted=False)

    def lower(self, rows: int, length: int) -> None:
        """Takes in that a pass of this shape did not fit. The gradients must have been dropped."""
        if self.capacity.shorter is not None and rows > self.capacity.rows:
            self.capacity = replace(self.capacity, shorter=None)  # the settled size still stands
            return
        if length > self.capacity.length and rows > 1:
            # Longer than anything measured, so the settled size still stands.
            self.capacity = self.capacity.after_long_pass_failed(rows, length)
            return
        typical = self._as_run(self.samples.typical)
        upper = max(self._floor, int(self.capacity.rows * LATE_FALL))
        self._adopt(self._measure(typical, upper, enough=self._floor), typical.width)

    def insist_on_whole(self, batch: Batch, last_chance: bool) -> None:
        """A batch that may not be split did not fit. Returns only if the shortage has passed."""
        upper = self._share
        if last_chance:
            upper = min(upper - 1, max(self._floor, int(upper * LATE_FALL)))
        rows = self._measure(batch, upper, enough=upper)
        if rows < self._share:
            self._refuse(rows, batch.width)

    def collapse(self, rows: int, length: int | None) -> NoReturn:
        self.capacity = Capacity.tight(rows, length or 0)
        is_bound = rows == self.max_rows
        cause = f"passes are limited to {rows}" if is_bound else self._attempts.cause(nothing_fits=rows == 0)
        raise BatchCollapsed(rows, self._min_batch_size, length, cause)

    def refusal(self, batch_size: int, rows_per_device: int) -> CannotSplit:
        evidence = self.verdict.evidence if self.verdict.exactness == "unsplittable" else ""
        return CannotSplit(batch_size, rows_per_device * self._devices, evidence or "splitting is turned off")

    @property
    def _share(self) -> int:
        """The most rows of a batch that one device gets."""
        return math.ceil(self.samples.batch_size / self._devices)

    @property
    def _floor(self) -> int:
        return min(self._min_batch_size, self._share)

    def _measure(self, sample: Batch, upper: int, enough: int) -> int:
        """The rows that fit now. Too few are measured again, in case the shortage was passing."""
        for pause in (0, TRANSIENT_OOM_SECONDS):
            time.sleep(pause)
            with self._leaving_no_trace(), self._late_probe.room_taken() as has_room:
                rows = self._late_probe.largest(sample, upper) if has_room else 0
            if rows >= enough:
                break
        return rows

    def _adopt(self, rows: int, length: int) -> None:
        if is_collapse(rows, self._min_batch_size, self._share):
            self.collapse(rows, length)
        self.capacity = Capacity.tight(rows, length)

    def _refuse(self, rows: int, length: int) -> NoReturn:
        self._adopt(rows, length)
        raise self.refusal(self.samples.batch_size, rows)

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
        snapshot = Snapshot(self._attempts.memory.device, buffers_of(self._gradients.model))
        try:
            with self._attempts.memory.probing():
                yield
        except (BatchCollapsed, CannotSplit):  # after any other error the device may be unusable
            snapshot.restore()
            raise
        self.running_buffers = snapshot.changed_buffers() or self.running_buffers
        snapshot.restore()
