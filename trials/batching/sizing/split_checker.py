"""Holds one run's verdict on splitting, and checks again when a batch is unlike those that it rests on."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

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
from trials.batching.microbatch.batch import Batch
from trials.batching.microbatch.collated import split_by
from trials.batching.options import Splitting
from trials.batching.private_torch import BUFFERS
from trials.batching.sizing.probe_samples import choose_samples
from trials.batching.state_snapshot import Attribute, TrainerSnapshot, unlogged

# A check that has shown nothing is repeated on later batches, this often at most.
MAX_RECHECKS = 8
# A batch sampler may still give larger batches, which then need a check.
ONE_EXAMPLE = "the first batch has one example"
MOVES_WEIGHTS = "each pass updates weights, as of a moving average. Do that in a callback's on_step_end"


@dataclass(eq=False)
class SplitChecker:
    """Says whether and how batches may be split. The size finder builds on that."""

    gradients: Gradients
    guard: OomGuard
    measurements: Measurements
    min_batch_size: int
    splitting: Splitting
    max_rows: int
    devices: int
    known: ExactnessResult | None = None  # This is the verdict of another run with the same loss.

    def __post_init__(self) -> None:
        self.exactness = ExactnessResult("unverified", trim=False)
        # A forward pass changes these buffers and counters, so a failed step must restore them.
        self.running_state: list[Attribute] = []
        self.rechecks = 0
        self.is_borrowed = False  # The verdict is the known one.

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
        with self.restoring_state():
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
        may_show_more = self.exactness.evidence == NO_GRADIENT and self.rechecks < MAX_RECHECKS
        return (
            may_show_more
            or self.exactness.evidence == ONE_EXAMPLE
            or not self.exactness.covers(batch, self.gradients.loss)
        )

    def check_again(self, batch: Batch) -> None:
        """Checks on this batch's examples. The gradients must have been dropped."""
        self.rechecks, before = self.rechecks + 1, self.exactness
        with self.restoring_state():
            self._check(mixed_rows(batch, self.gradients.loss), batch)
        is_no_news = (
            self.exactness.status == "unverified"
            and before.status == "exact"
            and before.evidence != ONE_EXAMPLE
        )
        if is_no_news and split_by(batch, before.method).is_splittable and self.rechecks < MAX_RECHECKS:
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

    def stop_trimming(self, error: Exception) -> bool:
        """Returns whether trimming may be the error's cause, as for a model that needs a certain width."""
        may_help = self.exactness.trim and self.exactness.method == "slice" and oom.classify(error) is None
        if may_help:
            self.exactness = replace(self.exactness, trim=False)
        return may_help

    @contextmanager
    def restoring_state(self) -> Iterator[None]:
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
