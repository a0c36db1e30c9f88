"""Tells the head node what a trial uses of its GPU, and applies the shares that the head node gives it."""

import contextlib
import time
from collections.abc import Callable
from typing import Any

import psutil
from transformers import TrainerCallback

from trials.batching.memory.share import SHARE
from trials.batching.trainer import MEASURED_STEPS
from trials.records import Usage
from trials.training.callbacks.reporter import Send

# The interval between reports is this share of the time so far, within bounds.
INTERVAL_SHARE, MIN_INTERVAL_SECONDS, MAX_INTERVAL_SECONDS = 0.02, 0.5, 30


class UsageReporter(TrainerCallback):
    """Times each step from the end of the one before, since a trial may be bound by loading its data."""

    def __init__(self, trainer: Any, send: Send, share: Callable[[], float | None]) -> None:
        self._trainer = trainer
        self._send = send
        self._share = share
        self._began = self._reported_at = time.monotonic()
        self._last_step_ended: float | None = None
        self._steps_done = 0
        self._steps, self._examples, self._seconds = 0, 0, 0.0

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        now = time.monotonic()
        self._steps_done += 1
        if self._steps_done > MEASURED_STEPS and self._last_step_ended is not None:
            self._steps += 1
            self._examples += self._trainer.last_batch_size
            self._seconds += now - self._last_step_ended
        self._last_step_ended = now
        interval = min(max((now - self._began) * INTERVAL_SHARE, MIN_INTERVAL_SECONDS), MAX_INTERVAL_SECONDS)
        is_due = self._steps_done > MEASURED_STEPS and now - self._reported_at > interval
        if (share := self._share() or 1.0) != SHARE.fraction:
            SHARE.resize(share)
            is_due = True  # Another trial waits for the memory.
        if is_due or self._steps_done == MEASURED_STEPS or control.should_training_stop:
            self._report()

    def on_evaluate(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._steps_done >= MEASURED_STEPS or control.should_training_stop:
            self._report()
        self._last_step_ended = None

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._last_step_ended = None

    def _host_bytes(self) -> int:
        process = psutil.Process()
        total = process.memory_info().rss
        for worker in process.children() if self._trainer.args.dataloader_num_workers else []:
            with contextlib.suppress(psutil.Error):
                total += worker.memory_full_info().uss  # The rest it shares with this process.
        return total

    def _report(self) -> None:
        memory = SHARE.device_bytes, SHARE.needed_bytes(), self._host_bytes()
        self._send(Usage(SHARE.fraction, *memory, self._steps, self._examples, self._seconds))
        self._steps, self._examples, self._seconds = 0, 0, 0.0
        self._reported_at = time.monotonic()
