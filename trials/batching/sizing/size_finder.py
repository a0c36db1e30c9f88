"""Finds the micro-batch size before training, and lowers it after a later out-of-memory error."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from trials.batching.errors import BatchCollapsed, CannotSplit
from trials.batching.gradients.accumulation import Gradients
from trials.batching.memory.measurements import Measurements
from trials.batching.memory.oom_guard import OomGuard
from trials.batching.microbatch.batch import Batch, MicroBatches
from trials.batching.microbatch.length_buckets import bucket_by_length
from trials.batching.microbatch.partition import BACKOFF_FACTOR, Capacity, is_collapse, partition_rows
from trials.batching.options import Splitting
from trials.batching.sizing.cost_model import training_cost
from trials.batching.sizing.exactness import ExactnessResult, check_exactness
from trials.batching.sizing.probe import Probe
from trials.batching.sizing.probe_samples import choose_samples
from trials.batching.state_snapshot import Buffer, Snapshot, buffers_of

TRANSIENT_OOM_SECONDS = 1.0
# Not all of a row's memory shrinks with its length.
SHORT_ROW_TOKEN_SHARE = 0.9
_UNMEASURED = Capacity.tight(0, 0)


@dataclass(eq=False)
class MicroBatchSizeFinder:
    """Sizes one run's training micro-batches. Call `check`, then `find_size`, then `plan` for each batch."""

    gradients: Gradients
    guard: OomGuard
    measurements: Measurements
    min_batch_size: int
    splitting: Splitting
    max_rows: int
    devices: int

    def __post_init__(self) -> None:
        self._probe = Probe(self.gradients, self.guard, self.measurements)
        self._late_probe = Probe(self.gradients, self.guard, measurements=None)
        self._cost = training_cost(self.gradients.loss, is_shared=self.devices > 1)
        self.capacity = _UNMEASURED
        self.exactness = ExactnessResult("unverified", trim=False)
        # A forward pass changes these buffers, so a failed step must restore them.
        self.running_buffers: list[Buffer] = []

    @property
    def settled_size(self) -> int | None:
        return None if self.capacity is _UNMEASURED else self.capacity.rows

    @property
    def may_split(self) -> bool:
        if self.splitting == "exact":
            return self.exactness.status != "unsplittable"
        return self.splitting == "always"

    @property
    def may_bucket(self) -> bool:
        return self.splitting != "never" and self.exactness.status == "exact" and self.exactness.trim

    def check(self, loader: Any, first: Batch) -> None:
        """Picks the probe samples, and checks whether splitting is exact."""
        with self._restoring_state():
            self.samples = choose_samples(loader, first, self.gradients.loss)
            if self.samples.batch_size == 1:
                self.exactness = ExactnessResult("exact", trim=False)
            else:
                self.exactness = check_exactness(
                    self.gradients, self.guard, self.measurements, self.samples.mixed, self.max_rows
                )

    def find_size(self, first: Batch) -> None:
        if self.exactness.status == "unsplittable":  # BatchNorm, for one, rejects a single row.
            self._probe.min_rows = self._late_probe.min_rows = min(2, self.max_rows)
        with self._restoring_state(), self._probe.reserve_optimizer_memory() as has_memory:
            if not has_memory:
                self.collapse(0, None)
            self._find_capacity()
            if self._probe.skipped_a_fit and self.guard.memory.counts_only_probes:
                # Run the largest micro-batch once, or the recorded peak would be the exactness check's.
                split = self.plan(first, first.shard(0, self.devices), self.max_rows)
                rows = max(split.groups, key=lambda each: math.prod(split.shape(each)))
                self._probe.measure_peak(self.gradients.loss.batch(split.take(rows)))

    def plan(self, batch: Batch, rows: Sequence[int], max_rows: int) -> MicroBatches:
        """Splits `rows` into micro-batches that fit, or into length buckets if those are cheaper."""
        capacity, trim, cost = self.capacity, self.exactness.trim, self._cost

        def rows_at(length: int) -> int:
            return min(capacity.rows_at(length), max_rows)

        if len(rows) <= max_rows and capacity.takes_whole(len(rows), batch.width):
            plain = MicroBatches(batch, [list(rows)], trim and len(rows) < batch.rows)
        elif self.may_split:
            plain = MicroBatches(batch, partition_rows(batch.lengths(trim), rows_at, rows), trim)
        else:  # A collator made more rows than were probed, and more than max_micro_batch.
            raise self.refusal(batch.rows, max_rows)
        if cost is None or not self.may_bucket or not cost.may_gain(len(rows), batch.width):
            return plain
        cheaper = bucket_by_length(
            plain.groups, batch.lengths(plain.trim), batch.lengths(trim=True), rows_at, cost
        )
        return plain if cheaper is None else MicroBatches(batch, cheaper, trim=True)

    def _find_capacity(self) -> None:
        samples, share = self.samples, self._share
        upper = min(share, self.max_rows)
        if upper == share or not self.may_split:
            # Find the exact limit, because runs with other batch sizes can reuse it.
            rows = self._probe.largest(samples.longest, upper)
            if rows == share:
                self.capacity = Capacity.ample(share, samples.longest.width)
                return
            if not self.may_split:
                self._refuse(rows, samples.longest.width)
        longest = self.gradients.loss.batch(samples.longest.take([0], self.exactness.trim))
        typical = self._as_run(samples.typical)
        if longest.width > typical.width and not self._probe.fits(longest, 1):
            self.collapse(0, longest.width)
        self._adopt(self._probe.largest(typical, upper), typical.width)
        self._allow_more_short_rows(upper)

    def _allow_more_short_rows(self, upper: int) -> None:
        """Probes more rows at the median length, unless rows have two sequences, whose costs differ."""
        capacity, median = self.capacity, self._as_run(self.samples.median)
        if not self.may_bucket or len(median.lengths(trim=True)[0]) > 1:
            return
        tokens = capacity.rows * capacity.length * SHORT_ROW_TOKEN_SHARE
        rows = min(upper, int(tokens / median.width))
        if rows > capacity.rows and self._probe.fits(median, rows):
            self.capacity = replace(capacity, shorter=(rows, median.width))

    def lower(self, rows: int, length: int) -> None:
        """Lowers the capacity after an OOM at this shape. The gradients must have been dropped."""
        if self.capacity.shorter is not None and rows > self.capacity.rows:
            self.capacity = replace(self.capacity, shorter=None)  # The settled size still holds.
            return
        if length > self.capacity.length and rows > 1:
            # The rows were longer than any measured, so the settled size still holds.
            self.capacity = self.capacity.after_oom(rows, length)
            return
        typical = self._as_run(self.samples.typical)
        upper = max(self._floor, int(self.capacity.rows * BACKOFF_FACTOR))
        self._adopt(self._measure(typical, upper, enough=self._floor), typical.width)

    def require_whole(self, batch: Batch, last_chance: bool) -> None:
        """Probes again after an OOM in a batch that may not be split. It raises unless the batch now fits."""
        upper = self._share
        if last_chance:
            upper = min(upper - 1, max(self._floor, int(upper * BACKOFF_FACTOR)))
        rows = self._measure(batch, upper, enough=upper)
        if rows < self._share:
            self._refuse(rows, batch.width)

    def collapse(self, rows: int, length: int | None) -> NoReturn:
        self.capacity = Capacity.tight(rows, length or 0)
        limited = f"micro-batches are limited to {rows}"
        cause = limited if rows == self.max_rows else self.guard.cause(nothing_fits=rows == 0)
        raise BatchCollapsed(rows, self.min_batch_size, length, cause)

    def refusal(self, batch_size: int, rows_per_device: int) -> CannotSplit:
        evidence = self.exactness.evidence if self.exactness.status == "unsplittable" else ""
        return CannotSplit(batch_size, rows_per_device * self.devices, evidence or "splitting is turned off")

    @property
    def _share(self) -> int:
        """Returns the most rows of a batch that one device gets."""
        return math.ceil(self.samples.batch_size / self.devices)

    @property
    def _floor(self) -> int:
        return min(self.min_batch_size, self._share)

    def _measure(self, sample: Batch, upper: int, enough: int) -> int:
        """Returns the rows that fit now. Too few are measured again, in case the OOM was transient."""
        for pause in (0, TRANSIENT_OOM_SECONDS):
            time.sleep(pause)
            with self._restoring_state(), self._late_probe.reserve_optimizer_memory() as has_memory:
                rows = self._late_probe.largest(sample, upper) if has_memory else 0
            if rows >= enough:
                break
        return rows

    def _adopt(self, rows: int, length: int) -> None:
        if is_collapse(rows, self.min_batch_size, self._share):
            self.collapse(rows, length)
        self.capacity = Capacity.tight(rows, length)

    def _refuse(self, rows: int, length: int) -> NoReturn:
        self._adopt(rows, length)
        raise self.refusal(self.samples.batch_size, rows)

    def _as_run(self, sample: Batch) -> Batch:
        return self.gradients.loss.batch(sample.take(range(sample.rows), self.exactness.trim))

    @contextmanager
    def _restoring_state(self) -> Iterator[None]:
        snapshot = Snapshot(self.guard.memory.device, buffers_of(self.gradients.model))
        try:
            with self.guard.memory.probing():
                yield
        except (BatchCollapsed, CannotSplit):  # After any other error the device may be unusable.
            snapshot.restore()
            raise
        self.running_buffers = snapshot.changed_buffers() or self.running_buffers
        snapshot.restore()
