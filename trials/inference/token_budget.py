"""Learns how many tokens fit on a model's device, from the micro-batches that ran and those that failed."""

import math
import sys
from dataclasses import dataclass
from itertools import chain
from typing import Any

from trials.batching.memory.device import device_memory
from trials.batching.memory.oom_guard import OomGuard
from trials.units import parse_bytes

MAX_TRIES_ALONE = 2  # The first OOM may be due to another program, or to fragments that are now freed.
# The search ends when what fits is this close to what does not.
CLOSE_ENOUGH = 0.8
FIRST_RETRY_INTERVAL = 64


@dataclass
class TokenBudget:
    """Bounds rows times length, so that longer sequences go in smaller micro-batches."""

    fits: int = 0
    fails: float = math.inf
    successes: int = 0
    oom_count: int = 0
    retry_interval: int = FIRST_RETRY_INTERVAL

    def rows_at(self, length: int) -> int:
        """Returns at least 1. Each micro-batch is a step of a bisection, until little is left to gain."""
        if self.fails == math.inf:
            return sys.maxsize
        is_found = self.fits >= CLOSE_ENOUGH * self.fails
        return max(1, (self.fits if is_found else int(self.fits + self.fails) // 2) // max(length, 1))

    def worked(self, rows: int, length: int) -> None:
        if rows * length < self.fails:  # One row is tried whatever its length.
            self.fits = max(self.fits, rows * length)
        self.successes += 1
        # An OOM may have been transient, so larger sizes are retried at growing intervals.
        if self.successes >= self.retry_interval and self.fails != math.inf:
            self.fails, self.successes, self.retry_interval = 4 * self.fails, 0, 2 * self.retry_interval

    def failed(self, rows: int, length: int) -> None:
        self.oom_count += 1
        self.fails, self.successes = min(self.fails, rows * length), 0
        if self.fits >= self.fails:
            self.fits = 0


def limit_in_bytes(memory_limit: int | str | None) -> int | None:
    return None if memory_limit is None else parse_bytes(memory_limit)


def oom_guard_for(model: Any, limit: int | None) -> OomGuard:
    """Returns a guard for the model. Without a limit, it still catches the OOMs of an enclosing one."""
    return OomGuard(device_memory(model.device, limit, lambda: chain(model.parameters(), model.buffers())))
