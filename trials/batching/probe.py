"""Measures how many rows fit in one pass, with the gradients and the optimizer's state in place."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from trials.batching.attempts import Attempts, Shortage
from trials.batching.batch import Batch
from trials.batching.gradients import Gradients
from trials.batching.optimizer_room import rehearse_step, weights_kept
from trials.batching.private_transformers import stock_item_count
from trials.batching.sizing import largest_that_fits


class Probe:
    def __init__(self, gradients: Gradients, attempts: Attempts) -> None:
        self._gradients = gradients
        self._attempts = attempts
        self._trainer = gradients.loss.trainer
        self._safe_rows = 1
        self.fewest_rows = 1

    @contextmanager
    def room_taken(self) -> Iterator[bool]:
        """Holds what stays in memory between passes. Yields whether even that, and the step, fit."""
        try:
            with weights_kept(self._trainer.optimizer):
                room = self._attempts.run(self._take_room)
            yield not isinstance(room, Shortage)
        finally:
            self._gradients.drop()

    def largest(self, sample: Batch, upper: int) -> int:
        return largest_that_fits(partial(self.fits, sample), upper)

    def fits(self, sample: Batch, rows: int) -> bool:
        # Where too large a try would be killed, not refused, work up to it.
        tried = 0
        while self._safe_rows < rows:
            if self._safe_rows <= tried or not self._try(sample, tried := self._safe_rows):
                return False
        return self._try(sample, rows)

    def _try(self, sample: Batch, rows: int) -> bool:
        rows = max(rows, self.fewest_rows)
        outcome = self._attempts.run(lambda: self._run_pass(sample, rows))
        if isinstance(outcome, Shortage):
            return False
        self._safe_rows = max(rows, int(rows * self._attempts.memory.safe_growth()))
        return True

    def _run_pass(self, sample: Batch, rows: int) -> None:
        self._place_gradients()  # an OOM in backward may have taken some
        inputs = sample.take([row % sample.rows for row in range(rows)], trim=False)
        self._gradients.add_whole(inputs, stock_item_count(self._trainer, inputs))

    def _take_room(self) -> Any:
        self._place_gradients()
        return rehearse_step(self._trainer.optimizer)

    def _place_gradients(self) -> None:
        for parameter in self._gradients.parameters():
            if parameter.grad is None:
                parameter.grad = torch.ones_like(parameter)  # with zeros, Adam in fp16 divides 0 by 0
