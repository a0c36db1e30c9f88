"""Finds the micro-batch size before training, and lowers it after a later out-of-memory error."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from transformers.trainer_utils import has_length

from trials.batching.errors import BatchCollapsed, CannotSplit
from trials.batching.exactness.check import guess, methods_for, mixed_rows, unsplittable
from trials.batching.exactness.gradient_check import NO_GRADIENT, NO_MEMORY, GradientCheck
from trials.batching.exactness.moved_weights import MovedWeights
from trials.batching.exactness.result import ExactnessResult
from trials.batching.gradients.accumulation import Gradients
from trials.batching.memory import oom
from trials.batching.memory.measurements import Measurements
from trials.batching.memory.oom_guard import OomGuard
from trials.batching.microbatch.batch import Batch, MicroBatches
from trials.batching.microbatch.collated import natural, split_by
from trials.batching.microbatch.length_buckets import bucket_by_length
from trials.batching.microbatch.partition import BACKOFF_FACTOR, Capacity, is_collapse, partition_rows
from trials.batching.options import Splitting
from trials.batching.private_torch import BUFFERS
from trials.batching.sizing.cost_model import training_cost
from trials.batching.sizing.probe import Probe
from trials.batching.sizing.probe_samples import choose_samples
from trials.batching.state_snapshot import Attribute, TrainerSnapshot, unlogged

# A check that has shown nothing is repeated on later batches, this often at most.
MAX_RECHECKS = 8
TRANSIENT_OOM_SECONDS = 1.0
# A batch sampler may still give larger batches, which then need a check.
ONE_EXAMPLE = "the first batch has one example"
MOVES_WEIGHTS = "each pass updates weights, as of a moving average. Do that in a callback's on_step_end"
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
    known: ExactnessResult | None = None  # This is the verdict of another run with the same loss.

    def __post_init__(self) -> None:
        self._probe = Probe(self.gradients, self.guard, self.measurements)
        self._late_probe = Probe(self.gradients, self.guard, measurements=None)
        self._cost = training_cost(self.gradients.loss, is_shared=self.devices > 1)
        self.capacity = _UNMEASURED
        self.exactness = ExactnessResult("unverified", trim=False)
        # A forward pass changes these buffers and counters, so a failed step must restore them.
        self.running_state: list[Attribute] = []
        self._rechecks = 0
        self.is_borrowed = False  # The verdict is the known one.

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
        """Returns whether to split for speed alone, which must leave every output as a stock Trainer's."""
        verdict = self.exactness
        is_invisible = verdict.trim and verdict.method == "slice" and not self._has_counters
        return self.splitting != "never" and verdict.status == "exact" and is_invisible

    @property
    def _has_counters(self) -> bool:
        return bool(self.running_state or self.gradients.own_metrics.names)

    @property
    def buffers_change(self) -> bool:
        return any(name == BUFFERS for _, name in self.running_state)

    def check(self, loader: Any, first: Batch) -> None:
        """Picks the probe samples, and checks whether splitting is exact."""
        with self._restoring_state():
            self.samples = choose_samples(loader, first)
            batches, size = getattr(loader, "batch_sampler", None), self.samples.batch_size
            # A sampler may repeat or drop examples, as GRPO's does to make whole groups.
            epoch: Any = getattr(batches, "sampler", getattr(loader, "dataset", None))
            has_rest = has_length(epoch) and len(epoch) % size and not getattr(batches, "drop_last", False)
            self._has_only_full_batches = not has_rest  # The loss may then rely on the batch's size.
            if size == 1:
                self.exactness = replace(
                    guess(self.samples.mixed, self.gradients.loss, ONE_EXAMPLE), status="exact"
                )
            else:
                self._check(self.samples.mixed, self.samples.mixed)

    def needs_check(self, batch: Batch) -> bool:
        """Returns whether a batch that is about to be split is unlike those that the verdict rests on."""
        if batch.rows == 1:
            return False
        may_show_more = self.exactness.evidence == NO_GRADIENT and self._rechecks < MAX_RECHECKS
        return (
            may_show_more
            or self.exactness.evidence == ONE_EXAMPLE
            or not self.exactness.covers(batch, self.gradients.loss)
        )

    def check_again(self, batch: Batch) -> None:
        """Checks on this batch's examples. The gradients must have been dropped."""
        self._rechecks, before = self._rechecks + 1, self.exactness
        with self._restoring_state():
            self._check(mixed_rows(batch, self.gradients.loss), batch)
        is_no_news = (
            self.exactness.status == "unverified"
            and before.status == "exact"
            and before.evidence != ONE_EXAMPLE
        )
        if is_no_news and split_by(batch, before.method).is_splittable and self._rechecks < MAX_RECHECKS:
            self.exactness = before

    def _check(self, mixed: Batch, batch: Batch) -> None:
        methods = methods_for(batch, self.gradients.loss)
        check = GradientCheck(self.gradients, self.guard, self.measurements, self.max_rows, methods)
        result = check.run(mixed, self._has_only_full_batches)
        if self._moved_weights.exist:
            result = unsplittable(mixed, self.gradients.loss, MOVES_WEIGHTS)
        known = self.known
        self.is_borrowed = (
            result.evidence == NO_MEMORY
            and known is not None
            and (known.status == "unsplittable" or known.method in methods)
        )
        self.exactness = known if known is not None and self.is_borrowed else result

    def find_size(self, batch: Batch) -> None:
        if self.exactness.status == "unsplittable":
            for probe in (self._probe, self._late_probe):
                probe.expect_errors(batch if batch.rows <= self.max_rows else None)
                # Such a loss learns nothing from single rows, so none is offered as the batch to shrink to.
                probe.min_rows = min(2, self.max_rows) if self.splitting == "never" else 1
        with self._restoring_state(), self._probe.reserve_optimizer_memory() as has_memory:
            if not has_memory:
                self.collapse(0, None)
            try:
                self._find_capacity()
            except (BatchCollapsed, CannotSplit):
                raise
            except Exception as error:
                if not self.stop_trimming(error):
                    raise
                self._find_capacity()

    def stop_trimming(self, error: Exception) -> bool:
        """Returns whether trimming may be the error's cause, as for a model that needs a certain width."""
        may_help = self.exactness.trim and self.exactness.method == "slice" and oom.classify(error) is None
        if may_help:
            self.exactness = replace(self.exactness, trim=False)
        return may_help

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

    def _find_capacity(self) -> None:
        widest, share = self._for_probes(self.samples.longest), self._share
        upper = min(share, self.max_rows)
        if upper == share or not self.may_split:
            # Find the exact limit, because runs with other batch sizes can reuse it.
            rows = self._probe.largest(widest, upper)
            if rows == share:
                self.capacity = Capacity.ample(share, widest.width)
                return
            if not self.may_split:
                self._refuse(rows, widest.width)
        longest = widest.subset([0], self.exactness.trim)
        typical = self._as_run(self.samples.typical)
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
        batch, upper = self._for_probes(batch), self._share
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

    def _for_probes(self, sample: Batch) -> Batch:
        """Returns the sample as it will be split, or else in a form that can at least be repeated."""
        chosen = split_by(sample, self.exactness.method)
        return chosen if chosen.is_splittable else natural(sample)

    def _as_run(self, sample: Batch) -> Batch:
        return self._for_probes(sample).subset(range(sample.rows), self.exactness.trim)

    @contextmanager
    def _restoring_state(self) -> Iterator[None]:
        trainer = self.gradients.loss.trainer
        with unlogged(trainer):
            snapshot, moved = TrainerSnapshot(trainer), MovedWeights(self.gradients)
            self._moved_weights = moved
            try:
                with self.guard.memory.probing(), moved.watched():
                    yield
            except (BatchCollapsed, CannotSplit):  # After any other error the device may be unusable.
                snapshot.restore()
                moved.restore()
                raise
            running = [
                (owner, name)
                for owner, name in snapshot.changed()
                if owner is trainer or owner is trainer.state or name == BUFFERS
            ]
            self.running_state = running or self.running_state
            snapshot.restore()
            moved.restore()
