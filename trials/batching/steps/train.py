"""Computes one optimizer step's gradient, and redoes it in smaller micro-batches until it fits."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers.utils import logging

from trials.batching.memory.oom_guard import OomFailure
from trials.batching.microbatch.batch import Batch, MicroBatches
from trials.batching.sizing.size_finder import MicroBatchSizeFinder
from trials.batching.state_snapshot import Snapshot

logger = logging.get_logger("transformers.auto_batch")

MAX_TRIES_AT_SMALLEST_SIZE = 3


class Step:
    """Accumulates the batches of one optimizer step. There are several if the user accumulates gradients."""

    _split: MicroBatches  # These micro-batches are running.

    def __init__(self, number: int, size_finder: MicroBatchSizeFinder) -> None:
        self.number = number
        self.was_split = False
        self._finder, self._gradients, self._guard = size_finder, size_finder.gradients, size_finder.guard
        self._start = Snapshot(self._guard.memory.device, size_finder.running_buffers)
        self._batches: list[tuple[Batch, Any]] = []
        self._added = 0
        self._max_rows = size_finder.max_rows
        self._irreducible_failures = 0

    def add(self, batch: Batch, num_items: Any) -> torch.Tensor:
        """Adds the batch's gradient to the step's, and returns its loss."""
        self._batches.append((batch, num_items))
        self._split = MicroBatches(batch, [range(batch.rows)], trim=False)
        return self._finish()

    def _finish(self) -> torch.Tensor:
        while isinstance(outcome := self._guard.run(self._add_remaining), OomFailure):
            self._start_over(outcome)
        return outcome

    def _add_remaining(self) -> torch.Tensor:
        for batch, num_items in self._batches[self._added :]:
            loss = self._add_one(batch, num_items)
            self._added += 1
        return loss

    def _add_one(self, batch: Batch, num_items: Any) -> torch.Tensor:
        split = self._plan(batch, range(batch.rows))
        if len(split.groups) == 1 and not split.trim:
            return self._gradients.add_whole(batch.whole(), num_items)
        self.was_split = True
        return self._gradients.add_split(split, num_items)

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
