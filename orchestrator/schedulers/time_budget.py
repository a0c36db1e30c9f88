"""Divides `search.max_minutes` among the parts of a command, so that it bounds them all."""

import math
from dataclasses import dataclass

from orchestrator.signals import Deadline

FREE_STARTUP_SECONDS = 30  # Or else the imports alone would use up a budget that is meant as a quick try.
GRACE_SHARE, MIN_GRACE_SECONDS = 0.1, 45
SMOKE_TEST_SHARE, MIN_SMOKE_TEST_SECONDS = 0.2, 20


@dataclass(frozen=True)
class TimeBudget:
    minutes: float | None

    @property
    def seconds(self) -> float:
        return self.minutes * 60 if self.minutes else math.inf

    @property
    def reason(self) -> str:
        return f"the sweep's {self.minutes or 0:g} minutes are up"

    @property
    def grace_seconds(self) -> float:
        """Returns how long the trials' stop and the winner's check may go on after the budget."""
        return max(self.seconds * GRACE_SHARE, MIN_GRACE_SECONDS)

    @property
    def smoke_test_seconds(self) -> float:
        return max(self.seconds * SMOKE_TEST_SHARE, MIN_SMOKE_TEST_SECONDS)

    def deadline(self, began: float, spent: float = 0, trials_began: float = math.inf) -> Deadline:
        """Returns when a command stops every job. `spent` are the seconds of the sweep's earlier starts.

        A command that begins with none left only finishes the winner. The grace may have been too short
        for that, so it gets as long as the sweep has run.
        """
        left = self.seconds - spent if spent < self.seconds else spent
        return Deadline(
            min(began + FREE_STARTUP_SECONDS, trials_began) + left + self.grace_seconds, self.reason
        )

    def deadline_to_compare(self, sweeps: Deadline, now: float) -> Deadline:
        """Gives `retrain` a grace of its own for scoring, since the sweep may have used up the first."""
        return Deadline(max(sweeps.at, now + self.grace_seconds), self.reason)


def counted_startup(seconds: float) -> float:
    """Returns the part of a start-up that comes off the trials' time."""
    return round(max(0, seconds - FREE_STARTUP_SECONDS), 1)
