"""How much fits on a model's device, learnt from the passes that ran and those that did not."""

import math
import sys
from dataclasses import dataclass
from itertools import chain
from typing import Any

from trials.batching.memory.device import device_memory
from trials.batching.memory.oom_guard import OomGuard
from trials.units import parse_bytes

TRIES_ALONE = 2  # the first shortage may be another program's, or due to fragments that it has now freed
# The search ends when what fits is this close to what does not.
CLOSE_ENOUGH = 0.8
FIRST_PATIENCE = 64


@dataclass
class TokenBudget:
    """Bounds rows times length, so that longer sequences go in smaller passes."""

    fits: int = 0
    fails: float = math.inf
    successes: int = 0
    oom_count: int = 0
    patience: int = FIRST_PATIENCE

    def rows_at(self, length: int) -> int:
        """At least 1. Each pass is a step of a bisection, until little is left to gain."""
        if self.fails == math.inf:
            return sys.maxsize
        is_found = self.fits >= CLOSE_ENOUGH * self.fails
        return max(1, (self.fits if is_found else int(self.fits + self.fails) // 2) // max(length, 1))

    def worked(self, rows: int, length: int) -> None:
        if rows * length < self.fails:  # one row is tried whatever its length
            self.fits = max(self.fits, rows * length)
        self.successes += 1
        # A shortage may have been passing, so it is doubted again at ever longer intervals.
        if self.successes >= self.patience and self.fails != math.inf:
            self.fails, self.successes, self.patience = 4 * self.fails, 0, 2 * self.patience

    def failed(self, rows: int, length: int) -> None:
        self.oom_count += 1
        self.fails, self.successes = min(self.fails, rows * length), 0
        if self.fits >= self.fails:
            self.fits = 0


def limit_in_bytes(memory_limit: int | str | None) -> int | None:
    return None if memory_limit is None else parse_bytes(memory_limit)


def oom_guard_for(model: Any, limit: int | None) -> OomGuard:
    """With no limit of its own, it still catches the shortages of one that surrounds it."""
    return OomGuard(device_memory(model.device, limit, lambda: chain(model.parameters(), model.buffers())))


def even_part(left: int, most: int) -> int:
    """The next part's size: 64 rows where 20 fit run as four parts of 16, which leaves slack at no cost."""
    return math.ceil(left / math.ceil(left / min(most, left)))
