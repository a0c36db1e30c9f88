"""Measures how many rows fit in one pass, with the gradients and the optimizer's state in place."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from trials.batching.gradients.accumulation import Gradients
from trials.batching.memory.measurements import Measurements
from trials.batching.memory.oom_guard import OomFailure, OomGuard
from trials.batching.microbatch.batch import Batch
from trials.batching.microbatch.partition import largest_that_fits
from trials.batching.private_transformers import stock_item_count
from trials.batching.sizing.optimizer_memory import allocate_optimizer_state, weights_kept

# Findings hold the weights, the gradients and the optimizer's step as one row of no length.
_ROOM = 1, 0


class Probe:
    """With no `findings` it tries everything and notes nothing, as after a shortage that may be passing."""

    def __init__(self, gradients: Gradients, attempts: OomGuard, findings: Measurements | None) -> None:
        self._gradients = gradients
        self._attempts = attempts
        self._findings = findings
        self._trainer = gradients.loss.trainer
        self._safe_rows = 1
        self._ran: list[tuple[int, int]] = []
        self.fewest_rows = 1
        self.skipped_a_fit = False

    @contextmanager
    def room_taken(self) -> Iterator[bool]:
        """Holds what stays in memory between passes. Yields whether even that, and the step, fit."""
        if self._known(*_ROOM) is False:
            yield False
            return
        try:
            with weights_kept(self._trainer.optimizer):
                room = self._attempts.run(self._take_room)
            if isinstance(room, OomFailure):
                self._note(*_ROOM, room)
            yield not isinstance(room, OomFailure)
        finally:
            self._gradients.drop()

    def largest(self, sample: Batch, upper: int) -> int:
        guess = None if self._findings is None else self._findings.likely_rows(sample.width)
        return largest_that_fits(partial(self.fits, sample), upper, guess)

    def fits(self, sample: Batch, rows: int) -> bool:
        rows = max(rows, self.fewest_rows)
        if (known := self._known(rows, sample.width)) is not None:
            has_run = any(more >= rows and width >= sample.width for more, width in self._ran)
            self.skipped_a_fit |= known and not has_run
            return known
        # Where too large a try would be killed, not refused, work up to it.
        tried = 0
        while self._safe_rows < rows:
            if self._safe_rows <= tried or not self._try(sample, tried := self._safe_rows):
                return False
            if self._attempts.memory.surely_fits(rows / tried):
                self._note(rows, sample.width, None)
                self.skipped_a_fit = True
                return True
        return self._try(sample, rows)

    def measure_peak(self, sample: Batch) -> None:
        """Runs rows that are known to fit, for their peak of memory."""
        self._attempts.run(lambda: self._run_pass(sample, sample.rows))

    def _try(self, sample: Batch, rows: int) -> bool:
        rows = max(rows, self.fewest_rows)
        outcome = self._attempts.run(lambda: self._run_pass(sample, rows))
        self._note(rows, sample.width, outcome)
        if isinstance(outcome, OomFailure):
            return False
        self._ran.append((rows, sample.width))
        self._safe_rows = max(rows, int(rows * self._attempts.memory.safe_growth()))
        return True

    def _known(self, rows: int, length: int) -> bool | None:
        known = None if self._findings is None else self._findings.fits("probe", rows, length)
        self._attempts.was_forewarned |= known is False
        return known

    def _note(self, rows: int, length: int, shortage: OomFailure | None) -> None:
        if self._findings is not None and (shortage is None or shortage.certain):
            self._findings.note("probe", rows, length, fitted=shortage is None)

    def _run_pass(self, sample: Batch, rows: int) -> None:
        self._place_gradients()  # an OOM in backward may have taken some
        inputs = sample.take([row % sample.rows for row in range(rows)], trim=False)
        self._gradients.add_whole(inputs, stock_item_count(self._trainer, inputs))

    def _take_room(self) -> Any:
        self._place_gradients()
        return allocate_optimizer_state(self._trainer.optimizer)

    def _place_gradients(self) -> None:
        for parameter in self._gradients.parameters():
            if parameter.grad is None:
                parameter.grad = torch.ones_like(parameter)  # with zeros, Adam in fp16 divides 0 by 0
