"""Finds the micro-batch size before training, and lowers it after a later out-of-memory error."""

import math
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import NoReturn

from trials.batching.errors import BatchCollapsed, CannotSplit
from trials.batching.microbatch.batch import Batch, MicroBatches
from trials.batching.microbatch.collated import natural, split_by
from trials.batching.microbatch.length_buckets import bucket_by_length
from trials.batching.microbatch.partition import BACKOFF_FACTOR, Capacity, is_collapse, partition_rows
from trials.batching.sizing.cost_model import training_cost
from trials.batching.sizing.probe import Probe
from trials.batching.sizing.split_checker import SplitChecker

TRANSIENT_OOM_SECONDS = 1.0
# Not all of a row's memory shrinks with its length.
SHORT_ROW_TOKEN_SHARE = 0.9
_UNMEASURED = Capacity.tight(0, 0)


class MicroBatchSizeFinder(SplitChecker):
    """Sizes one run's training micro-batches. Call `check`, then `find_size`, then `plan` for each batch."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._probe = Probe(self.gradients, self.guard, self.measurements)
        self._late_probe = Probe(self.gradients, self.guard, measurements=None)
        self._cost = training_cost(self.gradients.loss, is_shared=self.devices > 1)
        self.capacity = _UNMEASURED

    @property
    def settled_size(self) -> int | None:
        return None if self.capacity is _UNMEASURED else self.capacity.rows

    def find_size(self, batch: Batch, is_late: bool = False) -> None:
        """Finds the capacity. `is_late` means after an OOM in this batch, which no earlier probe foresaw."""
        if self.exactness.status == "unsplittable":
            for each in (self._probe, self._late_probe):
                each.expect_errors(batch if batch.rows <= self.max_rows else None)
                # Such a loss learns nothing from single rows, so none is offered as the batch to shrink to.
                each.min_rows = min(2, self.max_rows) if self.splitting == "never" else 1
        probe, widest = self._probe_and_widest(batch, is_late)
        with self.restoring_state(), probe.reserve_optimizer_memory() as has_memory:
            if not has_memory:
                self.collapse(0, None)
            try:
                self._find_capacity(probe, widest)
            except (BatchCollapsed, CannotSplit):
                raise
            except Exception as error:
                if not self.stop_trimming(error):
                    raise
                self._find_capacity(probe, widest)

    def rows_that_fit(self, batch: Batch, least: int, upper: int, is_late: bool) -> int:
        """Returns the size up to `upper` that `find_size` would settle at, or 0 if that is under `least`."""
        probe, widest = self._probe_and_widest(batch, is_late)
        with self.restoring_state(), probe.reserve_optimizer_memory() as has_memory:
            if not has_memory or (self.may_split and self._overlong(probe, widest) is not None):
                return 0
            sample = self._as_run(self.samples.typical) if self.may_split else widest
            return probe.largest(sample, upper) if probe.fits(sample, least) else 0

    def plan(self, batch: Batch, rows: Sequence[int], max_rows: int) -> MicroBatches:
        """Splits `rows` into micro-batches that fit, or into length buckets if those are cheaper."""
        capacity, trim, cost = self.capacity, self.exactness.trim, self._cost
        batch = split_by(batch, self.exactness.method)

        def rows_at(length: int) -> int:
            return min(capacity.rows_at(length), max_rows)

        if len(rows) <= max_rows and capacity.takes_whole(len(rows), batch.width):
            plain = MicroBatches(batch, [list(rows)], trim and len(rows) < batch.rows)
        elif self.may_split:
            plain = MicroBatches(batch, partition_rows(batch.lengths(trim), rows_at, rows), trim)
        else:  # The batch is larger than was probed, or a later check has found it unsplittable.
            raise self.refusal(batch.rows, rows_at(batch.width))
        if cost is None or not self.may_bucket or not cost.may_gain(len(rows), batch.width):
            return plain
        cheaper = bucket_by_length(
            plain.groups, batch.lengths(plain.trim), batch.lengths(trim=True), rows_at, cost
        )
        return plain if cheaper is None else MicroBatches(batch, cheaper, trim=True)

    def _probe_and_widest(self, batch: Batch, is_late: bool) -> tuple[Probe, Batch]:
        widest = self._for_probes(self.samples.longest)
        if not is_late:
            return self._probe, widest
        batch = self._for_probes(batch)
        if batch.width > widest.width:  # A stream's samples come from its first batch.
            lengths = [sum(each) for each in batch.lengths(trim=True)]
            widest = batch.subset([lengths.index(max(lengths))], trim=False)
        return self._late_probe, widest

    def _find_capacity(self, probe: Probe, widest: Batch) -> None:
        share = self.share
        upper, rows = min(share, self.max_rows), None
        if upper == share or not self.may_split:
            # Find the exact limit, because runs with other batch sizes can reuse it.
            rows = probe.largest(widest, upper)
            if rows == share:
                self.capacity = Capacity.ample(share, widest.width)
                return
            if not self.may_split:
                self._refuse(rows, widest.width)
        if (length := self._overlong(probe, widest)) is not None:
            self.collapse(0, length)
        typical = self._as_run(self.samples.typical)
        if rows is None or typical.width != widest.width:
            rows = probe.largest(typical, upper)
        self._adopt(rows, typical.width)
        self._allow_more_short_rows(probe, upper)

    def _overlong(self, probe: Probe, widest: Batch) -> int | None:
        """Returns the length of the longest row, if it is longer than is typical and does not fit alone."""
        longest = widest.subset([0], self.exactness.trim)
        is_longer = longest.width > self._as_run(self.samples.typical).width
        return longest.width if is_longer and not probe.fits(longest, 1) else None

    def _allow_more_short_rows(self, probe: Probe, upper: int) -> None:
        """Probes more rows at the median length, unless rows have two sequences, whose costs differ."""
        capacity, median = self.capacity, self._as_run(self.samples.median)
        if not self.may_bucket or len(median.lengths(trim=True)[0]) > 1:
            return
        tokens = capacity.rows * capacity.length * SHORT_ROW_TOKEN_SHARE
        rows = min(upper, int(tokens / median.width))
        if rows > capacity.rows and probe.fits(median, rows):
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
        upper = max(self.floor, int(self.capacity.rows * BACKOFF_FACTOR))
        self._adopt(self._measure(typical, upper, enough=self.floor), typical.width)

    def require_whole(self, batch: Batch, last_chance: bool) -> None:
        """Probes again after an OOM in a batch that may not be split. It raises unless the batch now fits."""
        batch, upper = self._for_probes(batch), self.share
        if last_chance:
            upper = min(upper - 1, max(self.floor, int(upper * BACKOFF_FACTOR)))
        rows = self._measure(batch, upper, enough=upper)
        if rows < self.share:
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
    def share(self) -> int:
        """Returns the most rows of a batch that one device gets."""
        return math.ceil(self.samples.batch_size / self.devices)

    @property
    def floor(self) -> int:
        return min(self.min_batch_size, self.share)

    def _measure(self, sample: Batch, upper: int, enough: int) -> int:
        """Returns the rows that fit now. Too few are measured again, in case the OOM was transient."""
        for pause in (0, TRANSIENT_OOM_SECONDS):
            time.sleep(pause)
            with self.restoring_state(), self._late_probe.reserve_optimizer_memory() as has_memory:
                rows = self._late_probe.largest(sample, upper) if has_memory else 0
            if rows >= enough:
                break
        return rows

    def _adopt(self, rows: int, length: int) -> None:
        if is_collapse(rows, self.min_batch_size, self.share):
            self.collapse(rows, length)
        self.capacity = Capacity.tight(rows, length)

    def _refuse(self, rows: int, length: int) -> NoReturn:
        self._adopt(rows, length)
        raise self.refusal(self.samples.batch_size, rows)

    def _for_probes(self, sample: Batch) -> Batch:
        """Returns the sample as it will be split, or else in a form that can at least be repeated."""
        chosen = split_by(sample, self.exactness.method)
        return chosen if chosen.is_splittable else natural(sample)

    def _as_run(self, sample: Batch) -> Batch:
        return self._for_probes(sample).subset(range(sample.rows), self.exactness.trim)
