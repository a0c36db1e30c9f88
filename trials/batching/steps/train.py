"""One optimizer step's gradient, redone in smaller passes until it fits."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers.utils import logging

from trials.batching.gradients.accumulation import Gradients
from trials.batching.memory.oom_guard import OomFailure, OomGuard
from trials.batching.microbatch.batch import Batch, MicroBatches
from trials.batching.sizing.size_finder import MicroBatchSizeFinder
from trials.batching.state_snapshot import Snapshot

logger = logging.get_logger("transformers.auto_batch")

TRIES_AT_THE_SMALLEST_SIZE = 3


class Step:
    """Trainer hands over one batch a step, or several if the user accumulates."""

    _parts: MicroBatches  # the passes that are under way

    def __init__(
        self, number: int, gradients: Gradients, attempts: OomGuard, size_finder: MicroBatchSizeFinder
    ) -> None:
        self.number = number
        self.was_split = False
        self._gradients = gradients
        self._attempts = attempts
        self._size_finder = size_finder
        self._start = Snapshot(attempts.memory.device, size_finder.running_buffers)
        self._batches: list[tuple[Batch, Any]] = []
        self._added = 0
        self._max_rows = size_finder.max_rows
        self._irreducible_failures = 0

    def add(self, batch: Batch, num_items: Any) -> torch.Tensor:
        """Adds the batch's gradient to the step's, and returns its loss."""
        self._batches.append((batch, num_items))
        self._parts = MicroBatches(batch, [range(batch.rows)], trim=False)
        return self._finish()

    def _finish(self) -> torch.Tensor:
        while isinstance(outcome := self._attempts.run(self._add_remaining), OomFailure):
            self._start_over(outcome)
        return outcome

    def _add_remaining(self) -> torch.Tensor:
        for batch, num_items in self._batches[self._added :]:
            loss = self._add_one(batch, num_items)
            self._added += 1
        return loss

    def _add_one(self, batch: Batch, num_items: Any) -> torch.Tensor:
        parts = self._plan(batch, range(batch.rows))
        if len(parts.passes) == 1 and not parts.trim:
            return self._gradients.add_whole(batch.whole(), num_items)
        self.was_split = True
        return self._gradients.add_split(parts, num_items)

    def _plan(self, batch: Batch, rows: Sequence[int]) -> MicroBatches:
        self._parts = self._size_finder.plan(batch, rows, self._max_rows)
        return self._parts

    def _forget_progress(self) -> None:
        # Dropping the partial gradients also drops those of the step's earlier batches.
        self._gradients.drop()
        self._added = 0
        self._start.restore()

    def _start_over(self, shortage: OomFailure) -> None:
        self._forget_progress()
        self._attempts.memory.release()
        rows, length = self._parts.current_shape()
        self._size_finder.note_shortage(rows, length)
        self._irreducible_failures += rows == 1 or not self._size_finder.may_split
        last_chance = self._irreducible_failures == TRIES_AT_THE_SMALLEST_SIZE
        if not self._size_finder.may_split:
            self._size_finder.insist_on_whole(self._parts.batch, last_chance)
            return
        if last_chance:
            self._size_finder.collapse(0, length)
        self._size_finder.lower(rows, length)
        if self._size_finder.capacity.rows_at(length) >= rows:  # the probe did not meet what this step met
            self._max_rows = (rows + 1) // 2
        logger.warning(
            f"Step {self.number + 1} ran out of memory at {rows} rows of length {length}, and is redone "
            f"in smaller passes. The settled batch size is {self._size_finder.capacity.rows}. "
            f"({shortage.text})"
        )
