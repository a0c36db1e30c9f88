"""Measures how many rows fit in a micro-batch, with the gradients and the optimizer's state allocated."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from trials.batching.gradients.accumulation import Gradients
from trials.batching.memory import oom
from trials.batching.memory.measurements import Measurements
from trials.batching.memory.oom_guard import OomFailure, OomGuard
from trials.batching.microbatch.batch import Batch
from trials.batching.microbatch.partition import largest_that_fits
from trials.batching.private_transformers import stock_item_count
from trials.batching.sizing.optimizer_memory import allocate_optimizer_state, weights_kept

# This sentinel shape records the fixed memory: weights, gradients and the optimizer step.
_FIXED_MEMORY = 1, 0


class Probe:
    """Tries sizes. Without `measurements` it neither skips nor records any, as suits a transient OOM."""

    def __init__(self, gradients: Gradients, guard: OomGuard, measurements: Measurements | None) -> None:
        self._gradients = gradients
        self._guard = guard
        self._measurements = measurements
        self._trainer = gradients.loss.trainer
        self._safe_rows = 1
        self.min_rows = 1
        self._may_raise = False
        self._real_batch: Batch | None = None
        self._needs_real_batch = False

    def expect_errors(self, real_batch: Batch | None) -> None:
        """Falls back on a real batch if a probe raises, as an unsplittable loss may on any other."""
        self._may_raise, self._real_batch = True, real_batch

    @contextmanager
    def reserve_optimizer_memory(self) -> Iterator[bool]:
        """Holds the gradients and the optimizer state, and yields whether they and the optimizer step fit."""
        if self._known(*_FIXED_MEMORY) is False:
            yield False
            return
        try:
            with weights_kept(self._trainer.optimizer):
                state = self._guard.run(self._allocate)
            if isinstance(state, OomFailure):
                self._record(*_FIXED_MEMORY, state)
            yield not isinstance(state, OomFailure)
        finally:
            self._gradients.drop()

    def largest(self, sample: Batch, upper: int) -> int:
        guess = None if self._measurements is None else self._measurements.likely_rows(sample.width)
        return largest_that_fits(partial(self.fits, sample), upper, guess)

    def fits(self, sample: Batch, rows: int) -> bool:
        rows = max(rows, self.min_rows)
        if (known := self._known(rows, sample.width)) is not None:
            return known
        # Grow in safe increments, because the kernel may kill a CPU probe that is far too large.
        tried = 0
        while self._safe_rows < rows:
            if self._safe_rows <= tried or not self._try(sample, tried := self._safe_rows):
                return False
            if self._guard.memory.surely_fits(rows / tried):
                self._record(rows, sample.width, None)
                return True
        return self._try(sample, rows)

    def _try(self, sample: Batch, rows: int) -> bool:
        rows = max(rows, self.min_rows)
        try:
            outcome = self._guard.run(lambda: self._run_rows(sample, rows))
        except Exception as error:
            if not self._may_raise or self._needs_real_batch or oom.classify(error) is not None:
                raise
            if rows == 1:  # BatchNorm rejects only a single row.
                self.min_rows = 2
            elif self._real_batch is None:
                raise
            else:
                self._needs_real_batch, self.min_rows = True, self._real_batch.rows
            return self._try(sample, rows)
        self._record(rows, sample.width, outcome)
        if isinstance(outcome, OomFailure):
            return False
        self._safe_rows = max(rows, int(rows * self._guard.memory.safe_growth()))
        return True

    def _known(self, rows: int, length: int) -> bool | None:
        known = None if self._measurements is None else self._measurements.fits("probe", rows, length)
        self._guard.skipped_known_failure |= known is False
        return known

    def _record(self, rows: int, length: int, failure: OomFailure | None) -> None:
        if self._measurements is not None and (failure is None or failure.certain):
            self._measurements.record("probe", rows, length, fitted=failure is None)

    def _run_rows(self, sample: Batch, rows: int) -> None:
        self._allocate_gradients()  # An OOM in the backward pass may have freed some.
        if self._needs_real_batch and self._real_batch is not None:
            inputs = self._real_batch.whole()
        else:
            inputs = sample.take([row % sample.rows for row in range(rows)], trim=False)
        self._gradients.add_whole(inputs, stock_item_count(self._trainer, inputs))

    def _allocate(self) -> Any:
        self._allocate_gradients()
        return allocate_optimizer_state(self._trainer.optimizer)

    def _allocate_gradients(self) -> None:
        for parameter in self._gradients.parameters():
            if parameter.grad is None:
                parameter.grad = torch.ones_like(parameter)  # With zeros, Adam in fp16 divides 0 by 0.
