"""Finds how many trials gain from sharing one GPU, by measuring its throughput with one more or fewer."""

import statistics
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from trials.records import Usage

MAX_TRIALS = 8
MIN_SECONDS, MIN_STEPS = 2.0, 8  # of training, for a rate to count
# One more trial must add this much of a trial's rate. Less is noise, and it delays the others' results.
MIN_GAIN = 0.2
# A trial is paused, which costs a checkpoint and a start, only if it lowers the total to less than this.
FALL = 0.95
# A rate depends on the trial's neighbours, and they change.
EXPIRY_SECONDS = 900


@dataclass
class _Tally:
    began: float
    steps: int = 0
    examples: int = 0
    seconds: float = 0


class Throughput:
    """Compares a setting's rate only with its own, since another's examples cost more or less."""

    def __init__(self) -> None:
        self.places = 1  # the trials that the GPU may have
        self._tallies: dict[tuple[str, int], _Tally] = {}  # by the setting and the number of trials

    def add(self, setting: str, present: Sequence[str], usage: Usage, now: float) -> None:
        """Takes in steps that a trial took while the GPU had just the trials with the `present` settings."""
        self._tallies = {
            key: each for key, each in self._tallies.items() if now - each.began < EXPIRY_SECONDS
        }
        tally = self._tallies.setdefault((setting, len(present)), _Tally(now))
        tally.steps += usage.steps
        tally.examples += usage.examples
        tally.seconds += usage.seconds
        trials = len(present)
        if trials <= self.places and all(self._rate(each, trials) for each in present):
            direction = self._direction(present)
            # Memory or CPUs may keep places vacant, and there may be too many trials all the same.
            if trials == self.places or direction < 0:
                self.places = trials + direction

    def has_fallen(self, present: Sequence[str]) -> bool:
        """Returns whether the GPU has a trial too many, and would do more without it."""
        ratio = self._ratio(len(present), present)
        return len(present) > self.places and ratio is not None and ratio < FALL

    def _direction(self, present: Sequence[str]) -> int:
        trials = len(present)
        last_helps, next_helps = self._helps(trials, present), self._helps(trials + 1, present)
        if next_helps is None:
            next_helps = self._helps(trials + 1, {setting for setting, _ in self._tallies})
        if last_helps is False:
            return -1
        if not next_helps and last_helps is None and trials > 1:
            return -1  # The next trial to end is not replaced until that has been measured again.
        return int(next_helps is not False and trials < MAX_TRIALS)

    def _helps(self, trials: int, settings: Collection[str]) -> bool | None:
        ratio = self._ratio(trials, settings)
        return None if ratio is None else ratio >= 1 + MIN_GAIN / (trials - 1)

    def _ratio(self, trials: int, settings: Collection[str]) -> float | None:
        """Returns the total throughput with that many trials over that with one fewer, if it is known."""
        pairs = [(self._rate(each, trials), self._rate(each, trials - 1)) for each in settings]
        slowdowns = [now / before for now, before in pairs if now and before]
        return statistics.fmean(slowdowns) * trials / (trials - 1) if slowdowns else None

    def _rate(self, setting: str, trials: int) -> float | None:
        tally = self._tallies.get((setting, trials))
        if tally is None or tally.seconds < MIN_SECONDS or tally.steps < MIN_STEPS:
            return None
        return tally.examples / tally.seconds
