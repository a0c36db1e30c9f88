"""Computes one optimizer step's gradient, and redoes it in smaller micro-batches until it fits."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from transformers.utils import logging

from trials.batching.errors import BatchCollapsed, CannotSplit
from trials.batching.memory.oom_guard import OomFailure
from trials.batching.microbatch.batch import Batch, MicroBatches
from trials.batching.sizing.rescue import Rescue
from trials.batching.state_snapshot import Snapshot

logger = logging.get_logger("transformers.auto_batch")

MAX_TRIES_AT_SMALLEST_SIZE = 3


class Step:
    """Accumulates the batches of one optimizer step. There are several if the user accumulates gradients."""

    _split: MicroBatches  # These micro-batches are running.

    def __init__(self, number: int, rescue: Rescue) -> None:
        self._rescue, size_finder = rescue, rescue.finder
        self.number = number
        self.statuses: set[str] = set()  # These are the verdicts under which batches were split.
        self._finder, self._gradients, self._guard = size_finder, size_finder.gradients, size_finder.guard
        self._start = Snapshot(self._guard.memory.device, size_finder.running_state)
        self._batches: list[tuple[Batch, Any]] = []
        self._added = 0
        self._checked: set[int] = set()
        self._max_rows = size_finder.max_rows
        self._irreducible_failures = 0

    def add(self, batch: Batch, num_items: Any) -> torch.Tensor:
        """Adds the batch's gradient to the step's, and returns its loss."""
        self._batches.append((batch, num_items))
        self._split = MicroBatches(batch, [range(batch.rows)], trim=False)
        return self._finish()

    def _finish(self) -> torch.Tensor:
        while self._added < len(self._batches):
            batch, num_items = self._batches[self._added]
            if self._needs_check(batch):
                self._forget_progress()
                self._check_again(batch)
            elif isinstance(outcome := self._attempt(batch, num_items), OomFailure):
                self._start_over(outcome)
            elif outcome is not None:
                self._added, loss = self._added + 1, outcome
        return loss

    def _attempt(self, batch: Batch, num_items: Any) -> torch.Tensor | OomFailure | None:
        """Returns None if the step starts over without trimming."""
        try:
            return self._guard.run(partial(self._add_one, batch, num_items))
        except (BatchCollapsed, CannotSplit):
            raise
        except Exception as error:
            if not (self._split.trim and self._finder.stop_trimming(error)):
                raise
        self._forget_progress()
        return None

    def _needs_check(self, batch: Batch) -> bool:
        split = self._plan(batch, range(batch.rows))
        return _is_split(split) and id(batch) not in self._checked and self._rescue.needs_check(batch)

    def _check_again(self, batch: Batch) -> None:
        before = self._finder.exactness
        self._checked.add(id(batch))
        self._finder.check_again(batch)
        self._agree()
        after = self._finder.exactness
        if (after.method, after.trim) != (before.method, before.trim) or not self._finder.may_split:
            self._rescue.find_size(batch)

    def _agree(self) -> None:
        """Settles a new verdict with the other ranks, if there are any."""

    def _add_one(self, batch: Batch, num_items: Any) -> torch.Tensor:
        if not _is_split(self._split):
            return self._gradients.add_whole(batch.whole(), num_items)
        loss = self._add_split(self._split, num_items)
        self._gradients.own_metrics.merge(self._gradients.own_metrics.changes)
        return loss

    def _add_split(self, split: MicroBatches, num_items: Any) -> torch.Tensor:
        self.statuses.add(self._finder.exactness.status)
        return self._gradients.add_split(split, self._finder.exactness.rule, num_items)

    def _plan(self, batch: Batch, rows: Sequence[int]) -> MicroBatches:
        self._split = self._finder.plan(batch, rows, self._max_rows)
        return self._split

    def _forget_progress(self) -> None:
        # Dropping the partial gradients also drops those of the step's earlier batches.
        self._gradients.drop()
        self._added = 0
        self._start.restore()

    def _start_over(self, failure: OomFailure) -> None:
        self._forget_progress()
        self._guard.memory.release()
        rows, length = self._split.shape()
        # This is only recorded: a later run that avoided this shape would sample other dropout masks.
        self._finder.measurements.record("training", rows, length, fitted=False)
        if self._rescue.run(partial(self._lower, rows, length, failure), self._split.batch, is_late=True):
            self._max_rows, self._irreducible_failures = self._finder.max_rows, 0

    def _lower(self, rows: int, length: int, failure: OomFailure) -> None:
        self._irreducible_failures += rows == 1 or not self._finder.may_split
        last_chance = self._irreducible_failures == MAX_TRIES_AT_SMALLEST_SIZE
        if not self._finder.may_split:
            self._finder.require_whole(self._split.batch, last_chance)
            return
        if last_chance:
            self._finder.collapse(0, length)
        self._finder.lower(rows, length)
        if self._finder.capacity.rows_at(length) >= rows:  # The probe did not reproduce the error.
            self._max_rows = (rows + 1) // 2
        logger.warning(
            f"Step {self.number + 1} ran out of memory at {rows} rows of length {length}, and is redone "
            f"in smaller micro-batches. The settled batch size is {self._finder.capacity.rows}. "
            f"({failure.text})"
        )


def _is_split(split: MicroBatches) -> bool:
    return len(split.groups) > 1 or split.trim
